// Consumers' shards and pipelines' tables, with how far each is behind its sources.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { ago, count, moment, size } from "./format.js";
import {
  card, journalLink, link, pager, route, selectorLink, sparkline, state, table,
} from "./parts.js";

export function lag({ page }, signal) {
  return async (show) => {
    const data = await ask("lag", { page }, signal);
    show(shards(data), pipelines(data));
  };
}

const errorColumn = (rows) =>
  rows.some((row) => row.error) ? [["Error", (row) => row.error, "wrapped.error"]] : [];

function shards(data) {
  const sources = ([first, ...more]) => [
    first && journalLink(first),
    more.length > 0 && h("span.muted", ` +${more.length}`),
  ];
  const columns = [
    ["Application", (row) => h("b", row.application)],
    ["Shard", (row) => row.id],
    ["State", (row) => state(row.state)],
    ["Consumers", (row) => route(row.route)],
    ["Reads", (row) => sources(row.sources)],
    ["Lag", (row) => size(row.lag_bytes), "number.steady"],
    ["", (row) => sparkline(`shard ${row.application} ${row.id}`, row.lag_bytes), "trend"],
    ...errorColumn(data.shards),
  ];
  const states = Object.entries(data.states).map(([word, number]) => `${count(number)} ${word}`);
  return card(
    "shards",
    "Shards",
    states.join(", "),
    table(columns, data.shards, "There are no shards. Start some with newsreel consume."),
    pager(data.page, data.per_page, data.shard_count, (page) => link("lag", { page })),
  );
}

function pipelines({ pipelines, pipeline_count, readable, now }) {
  const total = (heading, field) => [heading, (row) => count(row.totals[field]), "number"];
  const fault = (heading, field) => [
    heading,
    (row) => h(row.totals[field] ? "b.alarm" : "span.muted", count(row.totals[field])),
    "number",
  ];
  const broken = (row) =>
    Object.entries(row.totals.broken)
      .filter(([, rows]) => rows)
      .map(([name, rows]) => h("div.broken", `${name}: ${count(rows)}`));
  const source = (row) => h("div.muted.wrapped", `from ${row.sources.join(", ")}`);
  const columns = [
    ["Table", (row) => [selectorLink(`table=${row.table}`, row.table), source(row)]],
    ["State", (row) => state(row.state)],
    total("Batches", "batches"),
    ["Last batch", (row) => ago(row.committed_at && now - row.committed_at), "number"],
    total("Rows in", "rows_in"),
    total("Rows out", "rows_out"),
    fault("Late", "late"),
    fault("Future", "future"),
    fault("Bad", "bad"),
    ...(pipelines.some((row) => broken(row).length) ? [["Broken", broken, "wrapped"]] : []),
    ["Watermark (UTC)", (row) => (row.watermark ? moment(row.watermark) : "–")],
    ["Lag", (row) => size(row.lag_bytes), "number.steady"],
    ["", (row) => sparkline(`pipeline ${row.table}`, row.lag_bytes), "trend"],
    ...errorColumn(pipelines),
  ];
  const empty = readable
    ? "No pipeline has run. Start one with newsreel run."
    : "This token may not read the progress of pipelines.";
  const cut = pipeline_count > pipelines.length && `${pipelines.length} of ${pipeline_count}`;
  return card("pipelines", "Pipelines", cut, table(columns, pipelines, empty));
}
