// A page of a table's records: the newest, which it keeps current, those at a place, or a search's.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { count, exactly, plural } from "./format.js";
import { button, link, recordLink } from "./parts.js";

const FULL_PAGE = 50;
const MAX_COLUMNS = 100;

export class Rows {
  paused = false;
  searching = false;
  #page = null;
  #problem = "";

  constructor(parameters) {
    const { name, partition, field, test, value, before, after, to } = parameters;
    this.filter = { name, partition, field, test, value };
    this.place = { before, after, to };
    this.isLive = !(value || before || after || to);
  }

  /** The newest are read again only when the table's `state` has changed, or is not known. */
  async update(state, draw, signal) {
    try {
      if (!this.#page) {
        if (this.filter.value && !this.#problem) draw();
        this.#page = { ...(await this.#ask(this.place, signal)), state };
      } else if (this.isLive && !this.paused && (!state || state !== this.#page.state)) {
        const page = await this.#ask({}, signal);
        if (!this.paused) this.#page = { ...page, state };
      }
      while (this.searching) {
        draw();
        await this.#searchFurther(signal);
      }
      this.#problem = "";
    } catch (error) {
      if (!error.status || error.status === 401) throw error;
      this.#problem = error.message.replace(/^./, (first) => first.toUpperCase());
    } finally {
      this.searching = false;
    }
  }

  aside() {
    if (!this.isLive) return h("a", { href: link("table", this.#unfiltered()) }, "Newest, live");
    const word = this.paused ? "paused" : "newest first";
    return h("span.buttons", word, button("pause", this.paused ? "Resume" : "Pause"));
  }

  view(data) {
    const page = this.#page;
    const problem = this.#problem && h("p.empty.alarm", { role: "alert" }, this.#problem);
    if (!page) return problem || h("p.empty", "Looking…");
    const { value } = this.filter;
    const empty = !value && h("p.empty", page.older || page.newer ? "No records here." : "There are no records yet.");
    return [
      h("div", problem, value && this.#progress(), page.note && h("p.empty", page.note)),
      page.rows.length ? grid(page, data) : empty,
      this.#pager(),
    ];
  }

  #ask(place, signal) {
    return ask("records", { ...this.filter, ...place }, signal);
  }

  #unfiltered() {
    return { name: this.filter.name, partition: this.filter.partition };
  }

  /** Where a search would go on from, unless its page is full. */
  #onward() {
    const { rows, older, newer } = this.#page;
    const [side, place] = this.place.after ? ["after", newer] : ["before", older];
    return place && rows.length < FULL_PAGE && { [side]: place };
  }

  async #searchFurther(signal) {
    const page = this.#page;
    const next = await this.#ask(this.#onward(), signal);
    if (this.place.after) Object.assign(page, { rows: [...next.rows, ...page.rows], newer: next.newer });
    else Object.assign(page, { rows: [...page.rows, ...next.rows], older: next.older });
    Object.assign(page, { examined: page.examined + next.examined, reached: next.reached });
    this.searching &&= Boolean(this.#onward());
  }

  #progress() {
    const { rows, examined, reached } = this.#page;
    const [way, end] = this.place.after ? ["on", "the newest"] : ["back", "the oldest"];
    const found = `Found ${count(rows.length)} in ${plural(examined, "record")}`;
    return h(
      "p.empty.buttons.progress",
      h("span", { role: "status" }, `${found}, ${way} to ${reached == null ? end : exactly(reached)}.`),
      this.#onward() && button("further", this.searching ? "Stop" : "Search further"),
    );
  }

  #pager() {
    const { older, newer } = this.#page;
    if (!older && !newer) return null;
    const step = (text, place) =>
      place ? h("a", { href: link("table", { ...this.filter, ...place }) }, text) : h("span.muted", text);
    return h(
      "div.pager",
      step("Newest", newer && {}),
      step("Newer", newer && { after: newer }),
      step("Older", older && { before: older }),
      step("Oldest", older && { after: "0:0:" }),
    );
  }
}

function cell(given) {
  const [kind, text] = given ?? [];
  return h(`td.cell${{ number: ".number", null: ".null" }[kind] ?? ""}`, { title: text?.length > 40 ? text : null }, text);
}

function grid({ rows, target }, { name, columns, key }) {
  const named = columns.length ? columns : rows.flatMap((row) => row.cells);
  const names = [...new Set(named.map(([column]) => column))].slice(0, MAX_COLUMNS);
  const hasHeaders = rows.some((row) => row.headers);
  const cells = rows.map((row) => new Map(row.cells));
  const hasKeys = rows.some((row, at) => row.key && row.key[1] !== cells[at].get(key)?.[1]);
  const isNumber = (column) => cells.some((each) => each.get(column)?.[0] === "number");
  const heads = [
    h("th.own", "Partition"),
    h("th.own.number", "Number"),
    h("th.own", "Time (UTC)"),
    hasKeys && h("th.own", "Key"),
    names.map((column) => h(isNumber(column) ? "th.number" : "th", column)),
    !names.length && h("th", "Value"),
    hasHeaders && h("th.own", "Headers"),
    h("td.filler"),
  ];
  const across = { colspan: names.length || 1 };
  const line = (row, at) => [
    h("td.muted", row.journal.startsWith(`${name}/`) ? row.journal.slice(name.length + 1) : row.journal),
    h("td.number", recordLink(row, count(row.number))),
    h("td.muted", exactly(row.time)),
    hasKeys && cell(row.key),
    row.bad
      ? h("td.cell.bad", across, h("b.alarm", "Bad record: "), h("span.alarm", row.bad), " ", h("code", row.whole[1]))
      : row.whole
        ? h("td.cell", across, row.whole[1])
        : names.length ? names.map((column) => cell(cells[at].get(column))) : h("td"),
    hasHeaders && cell(row.headers),
    h("td.filler"),
  ];
  const isTarget = (row) => target?.[0] === row.journal && target[1] === row.number;
  const body = rows.map((row, at) => h("tr", { "aria-current": isTarget(row) || null }, line(row, at)));
  const table = h("table", h("thead", h("tr", heads)), h("tbody", { "data-focus": "hold" }, body));
  const region = { tabindex: 0, role: "region", "aria-label": "Records", "data-key": location.hash };
  return h("div.scroll", region, table);
}
