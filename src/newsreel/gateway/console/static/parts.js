// Pieces that several views use.

import { h } from "./dom.js";
import { count } from "./format.js";

const HISTORY_POINTS = 40;
const MAX_HISTORIES = 1000;
const MAX_LABELS = 4;
const TONES = {
  good: ["active", "serving", "running", "stored"],
  wary: ["draining", "recovering", "spool"],
  bad: ["stalled", "sick", "failing", "unavailable", "silent", "failed", "unassigned", "lost"],
};
const histories = new Map();

/** All of a view's state is in the address, so that it can be shared and gone back to. */
export function link(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return query.size ? `#/${path}?${query}` : `#/${path}`;
}

export const journalLink = (name) => h("a.name", { href: link("journal", { name }) }, name);

export const tableLink = (name) => h("a.name", { href: link("table", { name }) }, name);

export function recordLink({ journal, number, offset }, text) {
  const which = number == null ? { offset: String(offset) } : { number: String(number) };
  return h("a", { href: link("record", { name: journal, ...which }) }, text);
}

export const selectorLink = (selector, text = selector, kind = "name") =>
  h(`a.${kind}`, { href: link("", { selector }), title: selector }, text);

export function labelChips(labels, most = MAX_LABELS) {
  const pairs = Object.entries(labels).flatMap(([name, values]) =>
    [values].flat().map((value) => (value ? `${name}=${value}` : name)),
  );
  // What does not fit is cut off, and this long one says least.
  pairs.sort((a, b) => a.startsWith("content-type=") - b.startsWith("content-type="));
  const chips = pairs.slice(0, most).map((pair) => selectorLink(pair, pair, "chip"));
  return [chips, pairs.length > most && h("span.muted", `+${pairs.length - most}`)];
}

export function state(word, detail) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(word)) ?? "plain";
  return h(`span.state.${tone}`, { title: detail || null }, word);
}

export const route = (members) =>
  members.length ? [members[0], h("span.muted", members.slice(1).map((id) => `, ${id}`))] : "–";

export const card = (id, title, aside, ...content) =>
  h("section.card", { id }, h("div.heading", h("h2", title), h("span.muted", aside)), content);

export const button = (action, text) => h("button", { type: "button", "data-action": action }, text);

/** A whole command for this broker. Only a secure origin has a clipboard. */
export function command(start) {
  const url = /^[\w:/.-]+$/.test(location.origin) ? location.origin : `'${location.origin}'`;
  const text = `${start} --broker ${url}`;
  const copy = navigator.clipboard && h("button", { type: "button", "data-copy": text }, "Copy");
  return h("div.command", h("code", text), copy);
}

export const tile = (label, value, detail) =>
  h("div.card.tile", h("span.muted", label), h("strong", value), h("div.muted.detail", detail));

/** A column is [heading, cell of a row, classes]. */
export function table(columns, rows, empty) {
  if (!rows.length) return h("p.empty", empty);
  const cell = (tag, classes, content) => h(classes ? `${tag}.${classes}` : tag, content);
  const head = columns.map(([heading, , classes]) => cell("th", classes, heading));
  const line = (row) => columns.map(([, content, classes]) => cell("td", classes, content(row)));
  const body = rows.map((row) => h("tr", line(row)));
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export function pager(page, perPage, total, linkTo) {
  if (total <= perPage) return null;
  const last = Math.ceil(total / perPage) - 1;
  const step = (text, to) =>
    to === page || to < 0 || to > last ? h("span.muted", text) : h("a", { href: linkTo(to) }, text);
  const shown = `${count(page * perPage + 1)}–${count(Math.min(total, (page + 1) * perPage))}`;
  return h(
    "div.pager",
    [step("First", 0), step("Previous", page - 1)],
    h("span", `${shown} of ${count(total)}`),
    [step("Next", page + 1), step("Last", last)],
  );
}

/** Notes one more value under `key`, and draws the latest ones. */
export function sparkline(key, value) {
  const values = histories.get(key) ?? [];
  if (value != null) values.push(value);
  histories.delete(key);
  histories.set(key, values.slice(-HISTORY_POINTS));
  if (histories.size > MAX_HISTORIES) histories.delete(histories.keys().next().value);
  const top = Math.max(...values, 1) * 1.1;
  const points = values.map((each, at) => `${at} ${(19 - (18 * each) / top).toFixed(1)}`);
  const drawn = points.length > 1 && values.some(Boolean);
  return h(
    "svg.spark",
    { viewBox: `0 0 ${Math.max(1, points.length - 1)} 20`, preserveAspectRatio: "none" },
    drawn && h("path.area", { d: `M0 20L${points.join("L")}V20Z` }),
    drawn && h("path.line", { d: `M${points.join("L")}` }),
  );
}
