// One journal: its state, the timeline of its fragments, its newest lines and its spec.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { count, duration, rate, size } from "./format.js";
import { card, labelChips, link, route, sparkline, state, table, tile } from "./parts.js";
import { Tail } from "./tail.js";
import { Timeline } from "./timeline.js";

const MAX_LABELS = 50;
// Paging through fragments changes the address, and must not fetch them all again.
let current = {};

export function journal({ name = "", page }, signal) {
  const refresh = async (show) => {
    const data = await ask("journal", { name }, signal);
    const { created } = data;
    // Another journal may have taken the name.
    if (current.name !== name || current.created !== created || current.tail.isOfOtherData) {
      current = { name, created, timeline: new Timeline(name), tail: new Tail(name), paused: false };
    }
    const { timeline, tail } = current;
    const top = [heading(data), tiles(data.row)];
    if (!data.readable) {
      const why = "Its fragments and content are not shown: this token may not read them.";
      return show(top, h("p.card.empty", why), spec(data));
    }
    const draw = () => {
      const { strip, list } = timeline.view(Math.max(0, Math.floor(page) || 0));
      const lines = tail.view(current.paused);
      show(top, strip, lines, h("div.columns.uneven", list, spec(data)));
    };
    await Promise.all([
      noteFailure(timeline, timeline.update(data.gaps, draw, signal)),
      current.paused || noteFailure(tail, tail.update(signal)),
    ]);
    draw();
  };
  refresh.actions = { pause: () => (current.paused = !current.paused) };
  refresh.forget = () => (current = {});
  return refresh;
}

/** A journal whose store is failing is just the one that somebody needs to see. */
async function noteFailure(part, work) {
  try {
    await work;
    part.problem = "";
  } catch (error) {
    if (!error.status || error.status === 401) throw error;
    part.problem = error.message;
  }
}

const heading = ({ row, table }) =>
  h(
    "div.title",
    h("h1", row.name),
    state(row.state),
    h("div", labelChips(row.labels, MAX_LABELS)),
    table && h("a", { href: link("table", { name: table, partition: row.name }) }, "See its records"),
    row.problem && h("p.alarm", row.problem),
  );

const tiles = (row) =>
  h(
    "div.tiles",
    tile("Appending", rate(row.rate), sparkline(`journal ${row.name}`, row.rate)),
    tile("Written", size(row.written), `head at offset ${count(row.head)}`),
    tile("In spool", size(row.unstored), "held by brokers, not yet stored"),
    tile("Replicas", count(row.route.length), route(row.route)),
  );

function spec({ settings, stores, schema }) {
  const columnTypes = schema.map(([name, type]) => h("span.column", name, h("span.muted", ` ${type}`)));
  const rows = [
    ["Stores", stores.map((url) => h("div", url))],
    ["Replication", settings.replication ?? "default"],
    ["Synced to disk", settings.sync ? "yes" : "no"],
    ["Fragments", `${size(settings.length)} or ${duration(settings.flush_interval)}`],
    ["Codec", settings.codec],
    ["Retention", settings.retention ? duration(settings.retention) : "for ever"],
    ...(schema.length ? [["Columns", columnTypes]] : []),
  ];
  const columns = [
    ["Setting", (row) => row[0], "muted"],
    ["Value", (row) => row[1], "wrapped"],
  ];
  return card("spec", "Spec", "", table(columns, rows));
}
