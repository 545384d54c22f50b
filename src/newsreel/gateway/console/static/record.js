// One committed record, with all of it.

import { ask, bytesOf } from "./api.js";
import { h } from "./dom.js";
import { count, exactly } from "./format.js";
import { LongText } from "./long.js";
import { card, journalLink, link, table, tableLink } from "./parts.js";

export function record({ name = "", number, offset }, signal) {
  let found, text, created;
  const refresh = async (show) => {
    const journal = await ask("journal", { name }, signal);
    if (!found || created !== journal.created) {
      found = await ask("record", { name, number, offset }, signal);
      const file = `record-${found.number}.${found.bad ? "bin" : "json"}`;
      [text, created] = [new LongText(bytesOf(found.content), file, !found.bad), journal.created];
    }
    show(heading(found, journal.table), facts(found, journal.table), text.view(found.bad ? "Bytes" : "As JSON"));
  };
  refresh.actions = { more: () => text.more(), download: () => text.download() };
  refresh.forget = () => (found = null);
  return refresh;
}

const heading = ({ journal, number, bad }, name) =>
  h(
    "div.title",
    h("h1", `Record ${count(number)}`),
    name && h("a", { href: link("table", { name, partition: journal, to: String(number) }) }, "See it among its neighbours"),
    bad && h("p.alarm", `This is a bad record: ${bad}`),
  );

function facts({ journal, time, offset, key, headers }, name) {
  const rows = [
    name && ["Table", tableLink(name)],
    [name ? "Partition" : "Journal", journalLink(journal)],
    ["Time (UTC)", exactly(time, 6)],
    ["Offset", count(offset)],
    key != null && ["Key", key],
    ...headers.map(([header, value]) => [`Header ${header}`, value]),
  ];
  const columns = [
    ["What", (row) => row[0], "muted"],
    ["Value", (row) => row[1], "wrapped.wide"],
  ];
  return card("facts", "Where and when", "", table(columns, rows.filter(Boolean)));
}
