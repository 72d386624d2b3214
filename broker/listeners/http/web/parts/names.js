// A field for the name of a queue or an exchange, of which there may be too many for a list.

import { get, path } from "../api.js";
import { h, update } from "../dom.js";
import { newId, objectName } from "./fields.js";

const OFFERED_MAX = 20;

/** Offers the names that contain what has been typed. `kind` is "queues" or "exchanges". */
export function nameField(label, kind, vhostOf, attributes) {
  const list = h("datalist", { id: newId() });
  const field = objectName(label, { ...attributes, list: list.id });
  async function offer() {
    const query = { name: field.read(), columns: "name", page: 1, page_size: OFFERED_MAX };
    // Without suggestions the name can still be typed.
    const page = await get(`${kind}/${path`${vhostOf()}`}`, query).catch(() => ({ items: [] }));
    const options = page.items.map((item) => item.name && h("option", { value: item.name }));
    if (query.name === field.read()) update(list, options);
  }
  for (const event of ["focus", "input"]) field.control.addEventListener(event, offer);
  field.element.append(list);
  return field;
}
