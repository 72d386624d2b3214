// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit"];

/** h("a.button.small", { href }, "text", child, [more]). The attributes may be left out. */
export const h = (selector, ...rest) => build("http://www.w3.org/1999/xhtml", selector, rest);
export const svg = (selector, ...rest) => build("http://www.w3.org/2000/svg", selector, rest);

const isPresent = (value) => value !== undefined && value !== null && value !== false;
const flatten = (children) => children.flat(Infinity).filter(isPresent);

function build(namespace, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS(namespace, tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.classList.add(...classes.filter(Boolean));
  element.append(...flatten(rest));
  return element;
}

/**
 * Gives `parent` these children, changing only what differs, so that focus, selection and
 * scrolling outlive each refresh. An element is never reused for one with another `data-key`:
 * the focused "Delete" button must not come to mean another row.
 */
export function update(parent, ...children) {
  const wanted = h("div", children).childNodes;
  morphChildren(parent, [...wanted]);
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function morphChildren(parent, wanted) {
  const spare = Map.groupBy([...parent.childNodes], keyOf);
  const kept = wanted.map((node) => morph(spare.get(keyOf(node))?.shift(), node));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function morph(old, fresh) {
  if (!old) return fresh;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    // `open` is the reader's doing, on a <details>.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  morphChildren(old, [...fresh.childNodes]);
  return old;
}
