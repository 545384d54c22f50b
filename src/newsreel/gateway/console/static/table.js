// One table: its figures, and its committed records as rows, newest first.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { count, plural, rate, size } from "./format.js";
import { card, journalLink, link, selectorLink, sparkline, table, tile } from "./parts.js";
import { Rows } from "./rows.js";

const MAX_KEPT = 10;
// By address, so that Back finds the very rows that were left.
const kept = new Map();

export function tableView(parameters, signal, isReturn) {
  const { name = "" } = parameters;
  let rows = (isReturn && kept.get(location.hash)) || new Rows(parameters);
  keep(rows);
  const refresh = async (show) => {
    const data = await ask("table", { name }, signal);
    // Another table may have taken the name.
    if ((rows.tableId ??= data.id) !== data.id) keep((rows = new Rows(parameters)));
    const draw = () =>
      show(
        heading(name, data),
        tiles(name, data),
        data.readable
          ? card("records", "Records", rows.aside(), forms(parameters, data), rows.view(data))
          : h("p.card.empty", "Its records are not shown: this token may not read them."),
        data.columns.length > 0 && columns(data),
      );
    if (data.readable) await rows.update(data.state, draw, signal);
    draw();
  };
  const go = (changes) => {
    const { partition, field, test, value } = parameters;
    const target = link("table", { name, partition, field, test, value, ...changes });
    if (target === location.hash) keep((rows = new Rows(parameters)));
    else location.assign(target);
  };
  refresh.actions = {
    pause: () => (rows.paused = !rows.paused),
    further: () => (rows.searching = !rows.searching),
    // Rows must not move from under the pointer or the keyboard.
    hold: () => (rows.paused = true),
    choose: (partition) => go({ partition }),
    jump: ({ partition, to }) => go({ partition, to: to.trim() }),
    search: ({ field, test, value }) => go(value ? { field, test, value } : NO_SEARCH),
  };
  refresh.forget = () => keep((rows = new Rows(parameters)));
  return refresh;
}

const NO_SEARCH = { field: "", test: "", value: "" };

function keep(rows) {
  kept.delete(location.hash);
  kept.set(location.hash, rows);
  if (kept.size > MAX_KEPT) kept.delete(kept.keys().next().value);
}

const heading = (name, { framing, key, lost }) =>
  h(
    "div.title",
    h("h1", name),
    h("span.muted", framing, key && `, partitioned by ${key}`),
    lost.length > 0 &&
      h("p.alarm", "Records were lost, so numbers jump, in ", lost.map((each) => [journalLink(each), " "])),
  );

const tiles = (name, { rows, offsets, totals }) =>
  h(
    "div.tiles",
    tile("Rows", count(rows), "committed"),
    tile("Appending", rate(offsets ? totals.rate : null), sparkline(`table ${name}`, totals.rate)),
    tile("Written", size(offsets ? totals.written : null), offsets && `${size(totals.unstored)} not yet stored`),
    tile(
      "Partitions",
      count(totals.journals),
      selectorLink(`table=${name}`, totals.troubled ? `${totals.troubled} in trouble` : "see the journals"),
    ),
  );

function forms({ partition, to, field, test, value }, data) {
  const labelled = (text, control) => h("label", h("span.muted", text), control);
  const input = (name, given, more) =>
    h("input", { name, value: given ?? "", autocomplete: "off", spellcheck: "false", ...more });
  const select = (name, chosen, options, more) =>
    h(
      "select",
      { name, ...more },
      options.map(([value, text]) => h("option", { value, selected: value === chosen || null }, text)),
    );
  const partitions = [["", "all"], ...data.partitions.map((each) => [each, each])];
  const form = (action, ...content) => h("form", { "data-action": action, "data-key": location.hash }, content);
  return h(
    "div.forms",
    form(
      "jump",
      labelled("Partition", select("partition", partition, partitions, { "data-submits": "choose" })),
      labelled("Number, or time in UTC", input("to", to, { placeholder: "120, 14:00, 2024-01-31 or 36h" })),
      h("button", "Go"),
    ),
    form(
      "search",
      labelled("Field", input("field", field, { placeholder: "any", list: "fields" })),
      labelled("Test", select("test", test, [["", "is"], ["contains", "contains"]])),
      labelled("Value", input("value", value)),
      h("button", "Find"),
      h("datalist", { id: "fields" }, data.columns.map(([name]) => h("option", { value: name }))),
    ),
  );
}

function columns({ columns }) {
  const cells = [["Column", (row) => row[0]], ["Type", (row) => row[1], "wrapped.muted.wide"]];
  return card("columns", "Columns", plural(columns.length, "column"), table(cells, columns));
}
