// Builds and updates the page. Strings only ever become text or attribute values, never markup.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "text", "title", "line"]);
// Control characters, and those that reorder or break a line.
const UNPRINTABLE = /[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
const SHORT_ESCAPES = { "\t": "\\t", "\n": "\\n", "\r": "\\r" };

export function printable(text) {
  return String(text).replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    const long = code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
    return SHORT_ESCAPES[character] ?? long;
  });
}

/** An element, as in h("td.number", { title }, child, ...). Empty children are left out. */
export function h(name, ...content) {
  const [tag, ...classes] = name.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  if (content[0]?.constructor === Object) {
    for (const [key, value] of Object.entries(content.shift())) {
      if (value != null) element.setAttribute(key, printable(value));
    }
  }
  for (const child of content.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(printable(child));
  }
  return element;
}

/** Give `parent` these children, changing only what differs: focus and selections survive. */
export function patch(parent, children) {
  children.forEach((fresh, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Text) old.data === fresh.data || (old.data = fresh.data);
    else patchElement(old, fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patchElement(old, fresh) {
  const isRenewed = old.dataset.key !== fresh.dataset.key;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
  // What was typed in it, and how far down it was scrolled, last until its key changes.
  if (isRenewed) {
    old.reset?.();
    old.scrollTop = 0;
  }
}
