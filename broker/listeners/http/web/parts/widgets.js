// The small pieces that pages are made of. A tone is "good", "warn", "bad" or "idle".

import { h } from "../dom.js";
import { UNKNOWN } from "../format.js";
import { href } from "../routes.js";

const NOTICE_MS = 5000;

/** Text that a user chose. It is isolated, so a right-to-left name cannot reorder its neighbours. */
export const name = (text) => h("bdi.name", text);

export const inVhost = (vhost) => h("span", "in vhost ", name(vhost));

export const subjectLine = (subject, vhost) =>
  h("p.subject", h("strong", name(subject)), " ", vhost && inVhost(vhost));

export const muted = (text = UNKNOWN) => h("span.muted", text);
export const chip = (text, tone = "", title = false) => h(`span.chip.${tone}`, { title }, text);
export const status = (tone, text) => h(`span.status.${tone}`, text);
export const chips = (texts) =>
  texts.length
    ? h(
        "span.placement",
        texts.map((text) => chip(text)),
      )
    : muted();
export const empty = (text) => h("p.empty", text);

export const zoneChip = ({ zone, votes }) =>
  Boolean(zone) && chip(zone, "idle", votes ? "Zone" : "Zone. This node has no vote");

export const button = (label, onclick, kind = "") =>
  h(`button.${kind}`, { type: "button", onclick, "data-key": label.textContent ?? label }, label);

export const queueLink = (vhost, queue) =>
  h("a", { href: href("queues", vhost, queue) }, name(queue));

export const exchangeLink = (vhost, exchange) =>
  h(
    "a",
    { href: href("exchanges", vhost, exchange || "amq.default") },
    name(exchange || "(default)"),
  );

export const heading = (title, details, actions) =>
  h("div.heading", h("div", h("h1", title), h("div.details", details)), h("div.actions", actions));

export const card = (title, body, aside) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), aside), body);

export const tiles = (...figures) =>
  h(
    "dl.tiles",
    figures.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );

export function pairs(table) {
  const entries = Object.entries(table ?? {});
  // Text is quoted, so that "5" and 5 differ. It is not escaped, so that a pattern reads as typed.
  const shown = (value) => (typeof value === "string" ? `"${value}"` : JSON.stringify(value));
  const pair = ([key, value]) => h("li", h("bdi.muted", key), " ", h("bdi", shown(value)));
  return entries.length ? h("ul.pairs", entries.map(pair)) : muted();
}

export const flags = (object, labels) =>
  Object.entries(labels).map(([field, label]) => Boolean(object[field]) && chip(label));

/** One that `lasts` is a failure that has no form to show in, and stays until it is dismissed. */
export function notify(text, { lasts = false } = {}) {
  const notices = document.getElementById("notices");
  const dismiss = () => notice.remove();
  const notice = lasts ? h("p.lasting", text, " ", button("Dismiss", dismiss)) : h("p", text);
  notices.querySelector("p:not(.lasting)")?.remove();
  notices.append(notice);
  if (!lasts) setTimeout(dismiss, NOTICE_MS);
}
