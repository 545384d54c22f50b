// Text that may be too long to lay out at once. All of it can be shown in steps, or saved.

import { h } from "./dom.js";
import { size } from "./format.js";
import { button, card } from "./parts.js";

const FIRST_BYTES = 256 << 10;

export class LongText {
  #shown = FIRST_BYTES;

  /** Line breaks are spelt out, unless the text `hasLines`. */
  constructor(bytes, fileName, hasLines = false) {
    Object.assign(this, { bytes, fileName, hasLines });
  }

  more() {
    this.#shown *= 4;
  }

  download() {
    const href = URL.createObjectURL(new Blob([this.bytes], { type: "application/octet-stream" }));
    h("a", { href, download: this.fileName }).click();
    URL.revokeObjectURL(href);
  }

  view(title) {
    const { length } = this.bytes;
    const isCut = length > this.#shown;
    const text = new TextDecoder().decode(this.bytes.subarray(0, this.#shown), { stream: isCut });
    const extent = isCut ? `the first ${size(this.#shown)} of ${size(length)}` : size(length);
    const lines = this.hasLines ? text.split("\n") : [text];
    return card(
      "whole",
      title,
      h("span.buttons", extent, isCut && button("more", "Show more"), button("download", "Download")),
      h("div.whole", lines.map((each) => h("div", each))),
    );
  }
}
