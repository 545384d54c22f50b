// Shows the view that the address names, and keeps it current for as long as the tab is seen.
//
// A view takes the address's parameters and gives a function that refreshes the page. That may
// have `actions`, by the `data-action` of buttons and forms, and `forget`, for when its data is gone.

import { ApiError, hasToken, setToken } from "./api.js";
import { patch, printable } from "./dom.js";
import { journal } from "./journal.js";
import { lag } from "./lag.js";
import { line } from "./line.js";
import { overview } from "./overview.js";
import { link } from "./parts.js";
import { arrive, restore } from "./places.js";
import { record } from "./record.js";
import { tableView } from "./table.js";

const VIEWS = new Map(Object.entries({ overview, journal, line, lag, record, table: tableView }));
const POLL_MS = 2000;
const TYPING_MS = 400;

const find = (selector) => document.querySelector(selector);
const main = find("main");
const filter = find("#filter input");
let running = new AbortController();
let shown = { view: null, at: null };
let refresh;
let wake = () => {};
let typing;
let typed = null;

function address() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/);
  const parameters = Object.fromEntries(new URLSearchParams(query));
  return { view: VIEWS.has(path) ? path : "overview", parameters };
}

async function start() {
  running.abort();
  running = new AbortController();
  const { signal } = running;
  const { view, parameters } = address();
  const isReturn = arrive();
  frame(view, parameters, isReturn);
  refresh = VIEWS.get(view)(parameters, signal, isReturn);
  const show = (...parts) => signal.aborted || patch(main, parts.flat().filter(Boolean));
  while (!signal.aborted) {
    const woken = new Promise((resolve) => (wake = resolve));
    const began = performance.now();
    if (!document.hidden) {
      const error = await refresh(show).catch((thrown) => thrown);
      if (signal.aborted) return;
      report(error instanceof Error ? error : null);
      if (error?.status === 401) return;
    }
    // A broker that is slow to answer has better things to do.
    const pause = Math.max(POLL_MS, 3 * Math.min(performance.now() - began, POLL_MS));
    await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pause))]);
  }
}

function frame(view, { selector = "", name }, isReturn) {
  const isOther = shown.view !== `${view} ${name}`;
  if (isOther) {
    shown = { view: `${view} ${name}`, at: null };
    main.replaceChildren();
  }
  document.title = name ? `${printable(name)} – newsreel` : "newsreel";
  // Typing may have gone on since it changed the address.
  if (isReturn || location.hash !== typed) {
    clearTimeout(typing);
    filter.value = selector;
  }
  typed = null;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.dataset.view.split(" ").includes(view) ? "page" : null;
  }
  find("#forget").hidden = !hasToken();
}

function report(error) {
  const status = error instanceof ApiError ? error.status : null;
  const locked = status === 401;
  if (!error) {
    shown.at = new Date();
    restore();
  }
  // What is gone must not stay in view, even faded.
  if ([401, 403, 404, 410].includes(status)) {
    main.replaceChildren();
    refresh.forget?.();
  }
  let message = error?.message ?? "";
  if (status === 0) {
    const stale = shown.at ? ` What you see is from ${shown.at.toLocaleTimeString()}.` : "";
    message += `${stale} Trying again.`;
  }
  find("#problem").textContent = printable(message.replace(/^./, (first) => first.toUpperCase()));
  find("#problem").hidden = !error || (locked && !hasToken());
  find("#sign-in").hidden = !locked;
  main.classList.toggle("stale", Boolean(error));
  const [word, tone] = status === 0 ? ["Unreachable", "bad"] : error ? ["", ""] : ["Live", "good"];
  find("#status").textContent = word;
  find("#status").className = word && `state ${tone}`;
}

function applyFilter() {
  clearTimeout(typing);
  const { view, parameters } = address();
  typed = link("", { selector: filter.value.trim(), order: parameters.order });
  // Each pause in typing is no page to go back to.
  if (view === "overview") location.replace(typed);
  else location.assign(typed);
}

function useToken(token) {
  setToken(token);
  // Nothing that the last token fetched may stay in memory.
  location.reload();
}

filter.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(applyFilter, TYPING_MS);
});
find("#filter").addEventListener("submit", (event) => {
  event.preventDefault();
  applyFilter();
});
find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken(event.target.elements.token.value);
});
find("#forget").addEventListener("click", () => useToken(""));
main.addEventListener("click", async ({ target }) => {
  const { link, copy, action } = target.dataset;
  if (link) location.assign(link);
  if (action && target.type === "button") {
    refresh.actions[action](target);
    wake();
  }
  if (copy) {
    await navigator.clipboard.writeText(copy);
    target.textContent = "Copied";
  }
});
main.addEventListener("submit", (event) => {
  event.preventDefault();
  refresh.actions[event.target.dataset.action](Object.fromEntries(new FormData(event.target)));
  wake();
});
main.addEventListener("change", ({ target }) => {
  if ("submits" in target.dataset) refresh.actions[target.dataset.submits](target.value);
});
for (const type of ["focusin", "pointerdown"]) {
  main.addEventListener(type, ({ target }) => {
    const action = target.closest("[data-focus]")?.dataset.focus;
    if (action) refresh.actions[action]();
  });
}
addEventListener("hashchange", start);
document.addEventListener("visibilitychange", () => wake());
start();
