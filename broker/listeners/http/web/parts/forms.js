// Forms, and the dialogs that hold them. A refusal shows in the form, which keeps what was typed.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { select } from "./fields.js";
import { button, name, notify } from "./widgets.js";

/** `submit` gets the fields' values under their keys. */
export function form({ fields = {}, verb, danger, submit, cancel, problem = "" }) {
  const alert = h("p.problem", { role: "alert" }, problem || null);
  const go = h(`button.${danger ? "destructive" : "primary"}`, verb);

  async function onsubmit(event) {
    event.preventDefault();
    if (go.ariaDisabled) return;
    go.ariaDisabled = "true";
    update(alert);
    try {
      const values = Object.entries(fields).map(([key, field]) => [key, field.read()]);
      await submit(Object.fromEntries(values));
    } catch (error) {
      update(alert, error.message);
    }
    go.ariaDisabled = null;
  }

  const elements = Object.values(fields).map((field) => field.element);
  const buttons = h("div.actions", cancel && button("Cancel", cancel), go);
  return h("form", { onsubmit }, h("div.fields", elements), alert, buttons);
}

/** `submit` returns a sentence that says what was done. */
export function openForm(visit, { title, about, submit, ...rest }) {
  const close = () => dialog.close();
  async function finish(values) {
    notify(await submit(values));
    close();
    visit.refresh();
  }
  const dialog = h(
    "dialog",
    { "aria-label": title },
    h("h2", title),
    about && h("p.about", about),
    form({ verb: title, ...rest, submit: finish, cancel: close }),
  );
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/** Asks before something that cannot be undone. The focus starts on Cancel. */
export function confirm(visit, { title, subject, consequence, act, done }) {
  const about = [h("strong", name(subject)), consequence];
  openForm(visit, { title, about, danger: true, submit: () => act().then(() => done) });
}

/** A button for a form that must first ask the node for its choices. */
export const formButton = (label, open, kind = "primary") =>
  button(label, () => open().catch((error) => notify(error.message)), kind);

export async function vhostField(value = "/") {
  const vhosts = await get("vhosts");
  return select(
    "Vhost",
    vhosts.map((vhost) => vhost.name),
    { value },
  );
}
