// The limits of a vhost or a user.

import { get, path, put, remove } from "../api.js";
import * as fields from "./fields.js";
import { openForm, requestButton, saveChanges } from "./forms.js";
import { name, pairs } from "./widgets.js";

// By the kind of owner, which is also the field that names it in the API's list.
const LIMITS = {
  vhost: { "max-connections": "Most connections", "max-queues": "Most queues" },
  user: { "max-connections": "Most connections", "max-channels": "Most channels" },
};

// A negative value is kept, and means no limit.
const inForce = (limits = {}) =>
  Object.fromEntries(Object.entries(limits).filter(([, value]) => value >= 0));

export const LIMITS_COLUMN = { title: "Limits", cell: (row) => pairs(row.limits) };

export async function addLimits(kind, rows) {
  const limits = new Map((await get(`${kind}-limits`)).map((it) => [it[kind], it.value]));
  for (const row of rows) row.limits = inForce(limits.get(row.name));
}

async function open(visit, kind, owner) {
  const url = `${kind}-limits/${path`${owner}`}`;
  const now = inForce((await get(url))[0]?.value);
  const field = ([key, label]) => [
    key,
    fields.integer(label, { min: 0, required: false, placeholder: "no limit", value: now[key] }),
  ];
  async function send(changes) {
    for (const [key, value] of Object.entries(changes)) {
      await (value === null ? remove(`${url}/${key}`) : put(`${url}/${key}`, { value }));
    }
  }
  openForm(visit, {
    title: "Set limits",
    about: ["For the ", kind, " ", name(owner), ". What is already open stays. 0 allows none."],
    fields: Object.fromEntries(Object.entries(LIMITS[kind]).map(field)),
    submit: (limits, initial) =>
      saveChanges(fields.changesBetween(initial, limits), send, "Limits set."),
  });
}

export const limitsButton = (visit, kind, owner) =>
  requestButton("Limits", () => open(visit, kind, owner));
