// Brokers by zone, and the tables and journals that a selector chooses.

import { Aside, ask, hasToken } from "./api.js";
import { h } from "./dom.js";
import { failures } from "./failures.js";
import { count, plural, rate, size } from "./format.js";
import {
  card, command, journalLink, labelChips, link, pager, route, sparkline, state, table, tableLink,
  tile,
} from "./parts.js";

export function overview(parameters, signal) {
  const { selector, order, page } = parameters;
  const failed = new Aside("failures", {}, signal);
  const rows = new Aside("rows", { selector }, signal);
  return async (show) => {
    const asked = ask("overview", { selector, order, page }, signal);
    const [data] = await Promise.all([asked, failed.update(), rows.update()]);
    const figures = {
      rate: (row) => (data.rated ? row.rate : null),
      size: (bytes) => size(data.offsets ? bytes : null),
      spark: (key, row) => sparkline(`${selector} ${key}`, figures.rate(row)),
    };
    show(
      tiles(data, figures),
      h("div.notices", failures(failed), !selector && !data.totals.journals && firstSteps()),
      h("div.columns", brokers(data, figures), tables(data, new Map(rows.data), figures)),
      journals(data, figures, parameters),
    );
  };
}

function firstSteps() {
  const rows = String.raw`printf 'station,minutes\nharbour,12\npark,7\n'`;
  return card(
    "first-steps",
    "Make a first table",
    "",
    h(
      "p.empty",
      "Run this in a shell, and the table appears here.",
      hasToken() && " Set NEWSREEL_TOKEN first, to a token that may apply and append.",
    ),
    command(`${rows} | newsreel ingest - --format csv --table rides`),
  );
}

function tiles({ totals, brokers, table_count }, figures) {
  const zones = new Set(brokers.map((broker) => broker.zone));
  const trouble = totals.troubled && h("span.alarm", `${count(totals.troubled)} in trouble`);
  return h(
    "div.tiles",
    tile("Appending", rate(figures.rate(totals)), figures.spark("all", totals)),
    tile("Journals", count(totals.journals), trouble || `in ${plural(table_count, "table")}`),
    tile("Written", figures.size(totals.written), `${figures.size(totals.unstored)} not yet stored`),
    tile("Brokers", count(brokers.length), `in ${plural(zones.size, "zone")}`),
  );
}

function brokers({ brokers }, figures) {
  const ordered = brokers.toSorted((one, other) => one.zone.localeCompare(other.zone));
  const opensZone = (row) => ordered.find((each) => each.zone === row.zone) === row;
  const columns = [
    ["Zone", (row) => opensZone(row) && h("b", row.zone)],
    ["Broker", (row) => h("span", { title: `${row.url} on ${row.host}` }, row.id)],
    ["State", (row) => state(row.state, row.problem)],
    ["Leads", (row) => count(row.primaries), "number"],
    ["Holds", (row) => count(row.replicas), "number"],
    ["Rate", (row) => rate(figures.rate(row)), "number.steady"],
  ];
  return card("brokers", "Brokers", "", table(columns, ordered, "No broker is a member."));
}

function tables({ tables, table_count }, rows, figures) {
  const trouble = (row) => row.troubled > 0 && h("span.alarm", ` ${row.troubled} in trouble`);
  const columns = [
    ["Table", (row) => [tableLink(row.name), trouble(row)]],
    ["Rows", (row) => count(rows.get(row.name)), "number"],
    ["Journals", (row) => count(row.journals), "number"],
    ["Written", (row) => figures.size(row.written), "number.steady"],
    ["Rate", (row) => rate(figures.rate(row)), "number.steady"],
    ["", (row) => figures.spark(`table ${row.name}`, row), "trend"],
  ];
  const cut = table_count > tables.length && `the first ${tables.length} of ${count(table_count)}`;
  return card("tables", "Tables", cut, table(columns, tables, "No journal here has a table label."));
}

function journals(data, figures, { selector, order = "name" }) {
  const sortable = (text, key) =>
    h("a", { href: link("", { selector, order: key }), "aria-current": key === order || null }, text);
  const columns = [
    [sortable("Journal", "name"), (row) => journalLink(row.name)],
    [sortable("State", "state"), (row) => state(row.state, row.problem)],
    ["Brokers", (row) => route(row.route)],
    ["Labels", (row) => labelChips(row.labels), "yielding"],
    [sortable("Written", "written"), (row) => size(row.written), "number.steady"],
    [sortable("In spool", "unstored"), (row) => size(row.unstored), "number.steady"],
    [sortable("Rate", "rate"), (row) => rate(row.rate), "number.steady"],
    ["", (row) => sparkline(`journal ${row.name}`, row.rate), "trend"],
  ];
  const empty = "No table or journal has this in its name, or matches it as a selector.";
  const toPage = (page) => link("", { selector, order, page });
  return card(
    "journals",
    "Journals",
    selector,
    table(columns, data.journals, selector ? empty : "There are no journals yet."),
    pager(data.page, data.per_page, data.totals.journals, toPage),
  );
}
