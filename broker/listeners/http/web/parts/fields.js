// Form fields. Each is { element, read() }, and `read` throws if what was typed cannot be used.

import { h } from "../dom.js";

let serial = 0;
const newId = () => `field-${++serial}`;
const VERBATIM = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

function labelled(label, control, hint, read = () => control.value) {
  control.id = newId();
  const note = hint && h("small", { id: newId() }, hint);
  if (note) control.setAttribute("aria-describedby", note.id);
  return { element: h("div.field", h("label", { for: control.id }, label), control, note), read };
}

export const text = (label, { hint, ...attributes } = {}) =>
  labelled(label, h("input", { ...VERBATIM, ...attributes }), hint);

/** One that is not `required` reads as undefined while it is empty. */
export function integer(label, attributes) {
  const input = h("input", { type: "number", required: true, ...attributes });
  return labelled(label, input, null, () => (input.value ? input.valueAsNumber : undefined));
}

export const textarea = (label) => labelled(label, h("textarea", { ...VERBATIM, rows: 5 }));

/** An option is a value, or [value, label]. */
export function select(label, options, { value: chosen, hint } = {}) {
  const option = (each) => {
    const [value, shown] = Array.isArray(each) ? each : [each, each];
    return h("option", { value, selected: value === chosen }, shown);
  };
  return labelled(label, h("select", options.map(option)), hint);
}

export function checkbox(label, checked = false) {
  const input = h("input", { type: "checkbox", checked });
  return { element: h("label.check", input, label), read: () => input.checked };
}

export function checkboxes(label, options, chosen = []) {
  const boxes = options.map((option) => checkbox(option, chosen.includes(option)));
  return {
    element: h(
      "fieldset.wide",
      h("legend", label),
      boxes.map((box) => box.element),
    ),
    read: () => options.filter((_, index) => boxes[index].read()),
  };
}

export function wide(field) {
  field.element.classList.add("wide");
  return field;
}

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

/** Rows of keys and values. Typing in the last row adds another. */
export function keyValues(label, { suggestions = [], value: initial = {} } = {}) {
  const list = h(
    "datalist",
    { id: newId() },
    suggestions.map((value) => h("option", { value })),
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
    const row = h(
      "div.key-value",
      { oninput: () => row.nextSibling || addRow() },
      input("key", { value: key, list: list.id }),
      input("value", { value }),
    );
    rows.append(row);
  }

  function read() {
    const entries = new Map();
    for (const row of rows.children) {
      const [key, value] = [...row.children].map((input) => input.value);
      if (!key && value) throw new Error(`${label}: the value ${value} has no key.`);
      if (entries.has(key)) throw new Error(`${label}: ${key} is given twice.`);
      if (key) entries.set(key, parseValue(value));
    }
    return Object.fromEntries(entries);
  }

  for (const [key, value] of Object.entries(initial)) addRow(key, JSON.stringify(value));
  addRow();
  const hint = h("small", 'A value is read as JSON if it is JSON: 5 is a number, and "5" is text.');
  return { element: h("fieldset.wide", h("legend", label), rows, list, hint), read };
}
