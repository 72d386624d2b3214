// The bar at the top of every page.

import { h } from "../dom.js";
import { href } from "../routes.js";
import { button, status } from "./widgets.js";

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const wanted = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = wanted === system ? "" : wanted;
  localStorage.setItem("theme", root.dataset.theme);
}

export const brand = () =>
  h("span.brand", h("img", { src: "web/icon.svg", alt: "" }), "mini-broker");

export function masthead({ sections, section, user, badge, main, logOut }) {
  const current = section?.under ?? section?.id;
  const tab = (each) =>
    h("a", { href: href(each.id), "aria-current": each.id === current && "page" }, each.title);
  const label = "Switch between light and dark";
  return h(
    "header.masthead",
    button("Skip to content", () => main.focus(), "skip"),
    brand(),
    h("nav", { "aria-label": "Sections" }, sections.filter((each) => !each.under).map(tab)),
    badge,
    h("button.quiet.theme", { onclick: switchTheme, "aria-label": label, title: label }),
    h("bdi.user", { title: `${user.name} (${user.tags.join(", ")})` }, user.name),
    button("Log out", logOut, "quiet"),
  );
}

export const isUp = (node) => node.running && node.in_service;

export function clusterBadge(nodes) {
  const up = nodes.filter(isUp).length;
  const alarmed = nodes.some((node) => node.alarms.length);
  const tone = alarmed || up <= nodes.length / 2 ? "bad" : up < nodes.length ? "warn" : "good";
  const text = `${up} of ${nodes.length} up${alarmed ? ", alarm" : ""}`;
  return h("a.cluster", { href: href(), title: "Nodes" }, status(tone, text));
}
