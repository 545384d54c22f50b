// All of one line of a journal.

import { ask, bytesOf } from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { LongText } from "./long.js";
import { journalLink } from "./parts.js";

// With no line break in more than any record has, it is no record.
const MAX_BYTES = 65 << 20;

export function line({ name = "", offset = "0" }, signal) {
  let text;
  const refresh = async (show) => {
    if (text) await ask("journal", { name }, signal);
    text ??= new LongText(await fetchLine(name, offset, signal), `line-${offset}.txt`);
    const where = h("span.muted", "in ", journalLink(name));
    show(h("div.title", h("h1", `Line at offset ${count(Number(offset))}`), where), text.view("Content"));
  };
  refresh.actions = { more: () => text.more(), download: () => text.download() };
  refresh.forget = () => (text = null);
  return refresh;
}

async function fetchLine(name, offset, signal) {
  const pieces = [];
  for (let taken = 0, more = true; more && taken < MAX_BYTES; taken += pieces.at(-1).length) {
    const piece = await ask("line", { name, from: taken ? Number(offset) + taken : offset }, signal);
    pieces.push(bytesOf(piece.data));
    ({ more } = piece);
  }
  return new Uint8Array(await new Blob(pieces).arrayBuffer());
}
