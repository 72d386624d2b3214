// Forms, and the dialogs that hold them. A refusal shows in the form, which keeps what was typed.

import { explain } from "../api.js";
import { h, update } from "../dom.js";
import { currentRoute } from "../routes.js";
import { group, select } from "./fields.js";
import { button, notify, subjectLine } from "./widgets.js";

/**
 * `submit(values, initial)` gets the fields' values under their keys, and those that the form began
 * with. `review`, called likewise, changes nothing and returns what to show first. If it or a field
 * has something to say, the form is sent only by a second press with the same values.
 * `stop` is for work that can be stopped part of the way. Nothing else can be cancelled once sent.
 */
export function form({ fields = {}, verb, danger, review, submit, cancel, stop, problem = "" }) {
  const all = group(fields);
  const notes = h("div.review", { role: "status" });
  const alert = h("p.problem", { role: "alert" }, problem || null);
  const progress = h("span.pending", { role: "status" });
  const back = cancel && button("Cancel", cancel);
  const halt = stop && button("Stop", stop);
  const go = h(`button.${danger ? "destructive" : "primary"}`);
  const initial = all.read();
  let reviewed;

  function oninput() {
    all.sync();
    reviewed = undefined;
    update(notes);
    update(go, review ? "Preview" : verb);
  }

  /** `phase` is "checking", "sending" or nothing. */
  function show(phase) {
    const isSending = phase === "sending";
    element.ariaBusy = String(isSending);
    go.ariaDisabled = phase ? "true" : null;
    if (isSending) go.focus();
    all.element.inert = isSending;
    if (back) back.hidden = isSending;
    if (halt) halt.hidden = !isSending;
    update(progress, phase && (isSending ? "Waiting for the cluster…" : "Checking…"));
  }

  async function passesReview(values) {
    if (reviewed === JSON.stringify(values)) return true;
    const [doubts, preview] = await Promise.all([all.doubts(), review?.(values, initial)]);
    // The user may have cancelled, or typed on, while the node was being asked.
    if (!element.isConnected || JSON.stringify(all.read()) !== JSON.stringify(values)) return false;
    if (!doubts.length && !preview) return true;
    reviewed = JSON.stringify(values);
    notes.replaceChildren(...doubts.map((doubt) => h("p.caution", doubt)), preview ?? "");
    update(go, doubts.length ? `${verb} anyway` : verb);
    notes.scrollIntoView({ block: "nearest" });
    return false;
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (go.ariaDisabled) return;
    update(alert);
    try {
      show("checking");
      const values = all.read();
      if (await passesReview(values)) {
        show("sending");
        await submit(values, initial);
      }
    } catch (error) {
      if (element.isConnected) update(alert, explain(error));
      else if (element.ariaBusy === "true") notify(`${verb}: ${explain(error)}`, { lasts: true });
      alert.className = error.isInDoubt ? "caution" : "problem";
      alert.scrollIntoView({ block: "nearest" });
      if (back && error.isInDoubt) update(back, "Close");
    }
    show();
  }

  // The second click of a double click would confirm what its user has not yet seen.
  go.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  const buttons = h("div.actions", progress, back, halt, go);
  const handlers = { onsubmit, oninput };
  const element = h("form", handlers, h("div.fields", all.element), notes, alert, buttons);
  oninput();
  show();
  return element;
}

/** `submit` returns a sentence that says what was done. */
export function openForm(visit, { title, about, submit, ...rest }) {
  if (document.querySelector("dialog") || visit.hasEnded) return;
  const close = () => dialog.close();
  async function finish(...values) {
    try {
      notify(await submit(...values));
      close();
    } finally {
      visit.refresh();
    }
  }
  const dialog = h(
    "dialog",
    { "aria-label": title },
    h("h2", title),
    about && h("div.about", about),
    form({ verb: title, ...rest, submit: finish, cancel: close }),
  );
  // A browser lets a page refuse `cancel` only once in a row, so the key is stopped as well.
  const stayIfBusy = (event) => dialog.querySelector("[aria-busy=true]") && event.preventDefault();
  dialog.addEventListener("cancel", stayIfBusy);
  dialog.addEventListener("keydown", (event) => event.key === "Escape" && stayIfBusy(event));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/** Asks before something that cannot be undone. The focus starts on Cancel. */
export function confirm(visit, { title, subject, vhost, consequence, act, done }) {
  const about = [subjectLine(subject, vhost), consequence];
  openForm(visit, { title, about, danger: true, submit: () => act().then(() => done) });
}

let isActing = false;

/** A button whose work starts with a request, such as a form that must ask for its choices. */
export function requestButton(label, act, kind = "") {
  async function onclick() {
    if (isActing) return;
    isActing = true;
    document.body.classList.add("waiting");
    try {
      await act();
    } catch (error) {
      notify(`${label}: ${explain(error)}`, { lasts: true });
    }
    document.body.classList.remove("waiting");
    isActing = false;
  }
  return button(label, onclick, kind);
}

/** It starts on the vhost that the list is filtered by. */
export const vhostField = (visit, value = currentRoute().query.get("vhost") ?? "/") =>
  select("Vhost", visit.login.vhosts, { value });

/** Sends an edit's `changes` with `send`, unless there are none. Returns what to tell the user. */
export async function saveChanges(changes, send, done) {
  if (!Object.keys(changes).length) return "Nothing was changed.";
  await send(changes);
  return done;
}
