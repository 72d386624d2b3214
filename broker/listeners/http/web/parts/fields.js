// Form fields. Each is { element, read() }, and `read` throws if what was typed cannot be used.
// One may also have `sync()`, which follows the other fields after any input, and `doubts()`,
// which gives warnings about a value that would be accepted but is probably a mistake.

import { h, update } from "../dom.js";

let serial = 0;
export const newId = () => `field-${++serial}`;
export const VERBATIM = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

function labelled(label, control, hint, read = () => control.value) {
  control.id = newId();
  const note = h("small", { id: newId() }, hint);
  control.setAttribute("aria-describedby", note.id);
  const element = h("div.field", h("label", { for: control.id }, label), control, note);
  return { element, control, note, read };
}

export const text = (label, { hint, ...attributes } = {}) =>
  labelled(label, h("input", { ...VERBATIM, ...attributes }), hint);

export const spaceDoubts = (label, value) =>
  value === value.trim() ? [] : [`${label}: “${value}” starts or ends with a space.`];

/** Text that names something, where a space at either end is unseen and makes another name. */
export function objectName(label, attributes) {
  const field = text(label, { required: true, ...attributes });
  return { ...field, doubts: () => spaceDoubts(label, field.read()) };
}

/** One that is not `required` reads as undefined while it is empty. */
export function integer(label, { hint, value, ...attributes } = {}) {
  const max = !JSON.isRawJSON(value) && Number.MAX_SAFE_INTEGER;
  const own = { type: "number", required: true, max, value: JSON.stringify(value) };
  const input = h("input", { ...own, ...attributes });
  return labelled(label, input, hint, () => (input.value ? input.valueAsNumber : undefined));
}

export const textarea = (label) => labelled(label, h("textarea", { ...VERBATIM, rows: 5 }));

/** An option is a value, or [value, label, hint]. A label must be short enough for a phone. */
export function select(label, options, { value: chosen } = {}) {
  const full = options.map((each) => (Array.isArray(each) ? each : [each, each]));
  const option = ([value, shown]) => h("option", { value, selected: value === chosen }, shown);
  const field = labelled(label, h("select", full.map(option)));
  return { ...field, sync: () => update(field.note, full[field.control.selectedIndex]?.[2]) };
}

export function checkbox(label, checked = false) {
  const input = h("input", { type: "checkbox", checked });
  return { element: h("label.check", input, label), read: () => input.checked };
}

export function checkboxes(label, options, chosen = []) {
  const all = [...new Set([...options, ...chosen])];
  const boxes = all.map((option) => checkbox(option, chosen.includes(option)));
  return {
    element: h(
      "fieldset.wide",
      h("legend", label),
      boxes.map((box) => box.element),
    ),
    read: () => all.filter((_, index) => boxes[index].read()),
  };
}

/** No input, only words. `words()` is asked again after any input. */
export function remark(words) {
  const element = h("div.wide.remark", { role: "status" });
  return { element, read() {}, sync: () => update(element, words()) };
}

export function wide(field) {
  field.element.classList.add("wide");
  return field;
}

/** A field that is there only while `applies()`. Otherwise it reads as undefined. */
export function when(applies, field) {
  const element = h("fieldset.group", field.element);
  return {
    element,
    read: () => (applies() ? field.read() : undefined),
    doubts: () => (applies() && field.doubts?.()) || [],
    sync() {
      element.hidden = element.disabled = !applies();
      field.sync?.();
    },
  };
}

/** Several fields as one. `combine` gets their values under their keys. Falsy ones are left out. */
export function group(fields, combine = (values) => values) {
  const entries = Object.entries(fields).filter(([, field]) => field);
  const all = entries.map(([, field]) => field);
  return {
    element: h(
      "div.group",
      all.map((field) => field.element),
    ),
    read: () => combine(Object.fromEntries(entries.map(([key, field]) => [key, field.read()]))),
    sync: () => all.forEach((field) => field.sync?.()),
    doubts: async () => (await Promise.all(all.map((field) => field.doubts?.() ?? []))).flat(),
  };
}

export const withoutUndefined = (table) =>
  Object.fromEntries(Object.entries(table).filter(([, value]) => value !== undefined));

/** What differs between two readings of a form. A key that has gone is null. */
export function changesBetween(before, now) {
  const keys = Object.keys({ ...before, ...now });
  const differs = (key) => JSON.stringify(before[key]) !== JSON.stringify(now[key]);
  return Object.fromEntries(keys.filter(differs).map((key) => [key, now[key] ?? null]));
}
