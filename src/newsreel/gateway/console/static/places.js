// Where the reader was on each page of the tab's history. The browser cannot restore that itself,
// since a page is empty until its data has come.

const KEY = "newsreel-places";
const MAX_PLACES = 100;

const places = new Map(JSON.parse(sessionStorage.getItem(KEY)));
const scrollers = () => [document.scrollingElement, ...document.querySelectorAll(".scroll, .lines")];
let entry = null;
let owed = null;
let isNew = false;

/** Call it when the address has changed, and the page has not. Whether it was visited before. */
export function arrive() {
  leave();
  const known = history.state?.entry;
  entry = known ?? Math.random();
  if (!known) history.replaceState({ entry }, "");
  owed = places.get(entry);
  isNew = !owed;
  return !isNew;
}

/** Call it once the page is drawn. */
export function restore() {
  if (isNew) document.querySelector("tr[aria-current]")?.scrollIntoView({ block: "nearest" });
  isNew = false;
  if (!owed) return;
  const links = [...document.querySelectorAll("main a")];
  links.find((each) => each.href === owed.focus)?.focus({ preventScroll: true });
  scrollers().forEach((each, at) => each.scrollTo(...(owed.scrolls[at] ?? [0, 0])));
  owed = null;
}

function leave() {
  if (entry === null || owed) return;
  const scrolls = scrollers().map((each) => [each.scrollLeft, each.scrollTop]);
  places.delete(entry);
  places.set(entry, { scrolls, focus: document.activeElement?.href });
  sessionStorage.setItem(KEY, JSON.stringify([...places].slice(-MAX_PLACES)));
}

history.scrollRestoration = "manual";
addEventListener("pagehide", leave);
