// The newest lines of a journal. When they come faster than anyone could read, it skips ahead.

import { ask, bytesOf } from "./api.js";
import { h } from "./dom.js";
import { size } from "./format.js";
import { button, card, link } from "./parts.js";

const MAX_LINES = 200;
const MAX_LINE_CHARACTERS = 2000;
const START_BYTES = 6000;

export class Tail {
  #lines = [];
  #offset = null;

  constructor(name) {
    this.name = name;
    this.problem = "";
    this.isOfOtherData = false;
  }

  async update(signal) {
    const { head, lines } = await ask("tail", { name: this.name, from: this.#offset }, signal);
    // A head goes back only with the data, as when a backup is restored.
    if (head < this.#offset) [this.#lines, this.isOfOtherData] = [[], true];
    const skipped = (lines[0]?.begin ?? head) - (this.#offset ?? Infinity);
    if (skipped > 0) this.#lines.push({ skipped, ended: true });
    for (const line of lines) this.#add({ ...line, start: bytesOf(line.start) });
    this.#offset = head;
    // One more, for the note of what was skipped.
    this.#lines = this.#lines.slice(-MAX_LINES - 1);
  }

  view(paused) {
    const { problem } = this;
    return card(
      "tail",
      "Live tail",
      button("pause", paused ? "Resume" : "Pause"),
      problem && h("p.empty.alarm", problem),
      this.#lines.length
        ? h("div.lines", { tabindex: 0 }, h("div", this.#lines.map((line) => this.#show(line))))
        : !problem && h("p.empty", "Waiting for appends."),
    );
  }

  #add(line) {
    const open = this.#lines.at(-1);
    if (!open || open.ended) return this.#lines.push(line);
    const start = Uint8Array.of(...open.start, ...line.start).subarray(0, START_BYTES);
    Object.assign(open, { end: line.end, ended: line.ended, start });
  }

  #show({ skipped, begin, end, ended, start }) {
    if (skipped) return h("div.skipped", `${size(skipped)} skipped`);
    const bytes = end - begin - ended;
    const text = new TextDecoder().decode(start).replace(/\r$/, "");
    if (bytes === start.length && text.length <= MAX_LINE_CHARACTERS) return h("div", text || " ");
    const href = link("line", { name: this.name, offset: String(begin) });
    return h("div", h("a", { href }, `See all ${size(bytes)}`), text.slice(0, MAX_LINE_CHARACTERS), "…");
  }
}
