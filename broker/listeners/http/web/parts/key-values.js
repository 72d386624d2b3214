// A field for a table of arguments or headers.

import { h } from "../dom.js";
import { group, newId, spaceDoubts, VERBATIM, withoutUndefined } from "./fields.js";

const TYPOS_MAX = 3;
const AS_JSON = 'A value is read as JSON if it is JSON: 5 is a number, and "5" is text.';
const AS_TEXT = 'Values are compared as text, so 5 finds both 5 and "5". Type no quotes.';

/** As in the `broker` command: JSON if it is JSON, and otherwise text. */
function parseValue(typed) {
  try {
    return JSON.parse(typed, (_, value) => {
      if (typeof value !== "number" || Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
      throw new RangeError(`${typed} is too large a number for a browser. Quote it to send text.`);
    });
  } catch (error) {
    if (error instanceof SyntaxError) return typed;
    throw error;
  }
}

/** How many letters must be added, dropped or replaced to make one word the other. */
function distance(word, other) {
  let row = Array.from({ length: other.length + 1 }, (_, at) => at);
  for (const letter of word.split("")) {
    const next = [row[0] + 1];
    for (let at = 0; at < other.length; at++) {
      next.push(Math.min(next[at] + 1, row[at + 1] + 1, row[at] + (letter !== other[at])));
    }
    row = next;
  }
  return row.at(-1);
}

/** The broker keeps an argument that it does not know, so a misspelt one silently does nothing. */
function spellingDoubts(key, known) {
  if (known.includes(key)) return [];
  const typos = (each) => distance(key.toLowerCase(), each);
  const near = known.filter((each) => typos(each) <= TYPOS_MAX);
  const [nearest] = near.sort((a, b) => typos(a) - typos(b));
  if (!nearest && !/^x[-_]/i.test(key)) return [];
  const guess = nearest ? ` Did you mean ${nearest}?` : "";
  return [`${key} means nothing to the broker here, so it will have no effect.${guess}`];
}

/**
 * Rows of keys and values. Typing in the last adds another. The `offered` keys are suggested, and
 * with `known` any other is checked for a misspelling.
 */
export function keyValues(label, options = {}) {
  const { known, offered = known ?? [], value: initial = {}, asText } = options;
  const list = h(
    "datalist",
    { id: newId() },
    offered.map((value) => h("option", { value })),
  );
  const rows = h("div");

  function addRow(key, value) {
    const input = (part, attributes) =>
      h("input", {
        ...VERBATIM,
        placeholder: part,
        "aria-label": `${label}: ${part}`,
        ...attributes,
      });
    function drop() {
      row.nextSibling.firstChild.focus();
      row.remove();
      rows.dispatchEvent(new Event("input", { bubbles: true }));
    }
    const row = h(
      "div.key-value",
      { oninput: () => row.nextSibling || addRow() },
      input("key", { value: key, list: list.id }),
      input("value", { value }),
      h("button.quiet", { type: "button", "aria-label": "Remove this row", onclick: drop }, "✕"),
    );
    rows.append(row);
  }

  // A value that was only shown goes back as it came, even one that could not have been typed.
  const shown = new Map(Object.values(initial).map((value) => [JSON.stringify(value), value]));

  function read() {
    const entries = new Map();
    for (const row of rows.children) {
      const [key, value] = [...row.children].map((input) => input.value);
      if (!key && value) throw new Error(`${label}: the value ${value} has no key.`);
      if (entries.has(key)) throw new Error(`${label}: ${key} is given twice.`);
      if (key) entries.set(key, asText ? value : (shown.get(value) ?? parseValue(value)));
    }
    return Object.fromEntries(entries);
  }

  const doubts = () =>
    Object.keys(read()).flatMap((key) => [
      ...spaceDoubts(label, key),
      ...(known ? spellingDoubts(key, known) : []),
    ]);

  for (const [key, value] of Object.entries(initial)) addRow(key, JSON.stringify(value));
  addRow();
  const hint = h("small", asText ? AS_TEXT : AS_JSON);
  return { element: h("fieldset.wide", h("legend", label), rows, list, hint), read, doubts };
}

/** One table, from fields that each read as a part of it. */
export const joined = (...parts) =>
  group({ ...parts }, (tables) => {
    const given = Object.values(tables).filter(Boolean).map(withoutUndefined);
    const entries = given.flatMap(Object.entries);
    const twice = entries.find(([key], at) => entries.findIndex(([other]) => other === key) < at);
    if (twice) throw new Error(`${twice[0]} is given twice.`);
    return Object.fromEntries(entries);
  });
