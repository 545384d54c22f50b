// What has failed among consumers and pipelines.

import { h } from "./dom.js";
import { ago, count } from "./format.js";
import { card, link, recordLink, table } from "./parts.js";

/** A shard's error, after a link to the record that caused it. */
export function failure({ error, journal, number, offset }) {
  if (!journal) return error;
  const which = number == null ? `The record at offset ${count(offset)}` : `Record ${count(number)}`;
  return [recordLink({ journal, number, offset }, `${which} of ${journal}`), ": ", error];
}

export function failures({ data, problem }) {
  if (problem) return h("p.card.empty", `Whether any consumer has failed is not known: ${problem}`);
  if (!data?.failures.length) return null;
  const { failures, failure_count, now } = data;
  const columns = [
    ["Failed", (row) => [h("b", row.name), h("div.muted", row.detail)], "wrapped.who"],
    ["Since", (row) => ago(row.failure.time ? now - row.failure.time : null)],
    ["Error", (row) => failure(row.failure), "wrapped.error.wide"],
  ];
  const all = h("a", { href: link("lag") }, failure_count > failures.length ? `See all ${count(failure_count)}` : "Details");
  return card("failures", "Consumers and pipelines that have failed", all, table(columns, failures));
}
