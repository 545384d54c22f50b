// Consumers' shards, groups and pipelines' tables, with how far each is behind its sources.

import { Aside, ask } from "./api.js";
import { h } from "./dom.js";
import { failure } from "./failures.js";
import { ago, count, duration, moment, size } from "./format.js";
import {
  card, journalLink, link, pager, route, sparkline, state, table, tableLink,
} from "./parts.js";

export function lag({ page }, signal) {
  const found = new Aside("groups", {}, signal);
  return async (show) => {
    const [data] = await Promise.all([ask("lag", { page }, signal), found.update()]);
    show(shards(data), groups(found, data.readable), pipelines(data));
  };
}

const lagColumns = (keyOf, inBytes = true) => [
  ["Lag, records", (row) => count(row.lag_records), "number"],
  ["Lag, time", (row) => (row.lag_seconds == null ? "–" : duration(row.lag_seconds)), "number"],
  ...(inBytes ? [["Lag, bytes", (row) => size(row.lag_bytes), "number.steady"]] : []),
  ["", (row) => sparkline(keyOf(row), inBytes ? row.lag_bytes : row.lag_records), "trend"],
];

const errorColumn = (rows, content) =>
  rows.some(content) ? [["Error", content, "wrapped.error"]] : [];

const sources = ([first, ...more]) => [
  first && journalLink(first),
  more.length > 0 && h("span.muted", ` +${more.length}`),
];

function shards(data) {
  const columns = [
    ["Application", (row) => h("b", row.application)],
    ["Shard", (row) => row.id],
    ["State", (row) => state(row.state)],
    ["Consumers", (row) => route(row.route)],
    ["Reads", (row) => sources(row.sources)],
    ...lagColumns((row) => `shard ${row.application} ${row.id}`),
    ...errorColumn(data.shards, (row) => row.failure && failure(row.failure)),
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

function groups({ data, problem }, readable) {
  const { groups = [], group_count } = data ?? {};
  const columns = [
    ["Group", (row) => h("b", row.name)],
    ["Members", (row) => count(row.members), "number"],
    ["Reads", (row) => sources(row.sources)],
    ...lagColumns((row) => `group ${row.name}`, false),
    ...errorColumn(groups, (row) => row.error),
  ];
  const none = data ? "There are no groups. A subscription that names one makes it." : "Listing…";
  const empty = readable ? problem || none : "This token may not read the progress of groups.";
  const cut = group_count > groups.length && `${groups.length} of ${count(group_count)}`;
  return card("groups", "Groups", cut, table(columns, groups, empty));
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
    ["Table", (row) => [tableLink(row.table), source(row)]],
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
    ...lagColumns((row) => `pipeline ${row.table}`),
    ...errorColumn(pipelines, (row) => row.error),
  ];
  const empty = readable
    ? "No pipeline has run. Start one with newsreel run."
    : "This token may not read the progress of pipelines.";
  const cut = pipeline_count > pipelines.length && `${pipelines.length} of ${pipeline_count}`;
  return card("pipelines", "Pipelines", cut, table(columns, pipelines, empty));
}
