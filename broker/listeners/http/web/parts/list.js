// A page that lists one kind of object. The node searches, sorts and pages, so the browser
// handles one screenful however many there are.

import { get, path } from "../api.js";
import { h, update } from "../dom.js";
import { count } from "../format.js";
import { currentRoute, rememberQuery } from "../routes.js";
import { table } from "./table.js";
import { heading, name } from "./widgets.js";

const PAGE_SIZE = 50;
const TYPING_MS = 120;
const VHOST_COLUMN = { title: "Vhost", sort: "vhost", cell: (row) => name(row.vhost) };

/**
 * `kind` is the API's collection. `inVhosts` adds a vhost column and filter where there are
 * several. `toggle` is { key, label } of a yes-or-no filter. `extend(rows)` adds to loaded rows.
 */
export function listPage(visit, { title, kind, columns, action, inVhosts, toggle, extend }) {
  const state = Object.fromEntries(currentRoute().query);
  const [filters, body, pager] = [h("span"), h("div"), h("div.pager")];
  let vhosts, typing;

  async function load() {
    vhosts ??= inVhosts ? (await get("vhosts")).map((vhost) => vhost.name) : [];
    const url = state.vhost && inVhosts ? `${kind}/${path`${state.vhost}`}` : kind;
    const query = { page: state.page || 1, page_size: PAGE_SIZE, name: state.name ?? "" };
    query.sort = state.sort || "name";
    query.sort_reverse = Boolean(state.reversed);
    if (toggle && state[toggle.key]) query[toggle.key] = true;
    const page = await get(url, query).catch((error) => {
      if (error.code !== "bad_request" || !state.page) throw error;
      state.page = ""; // The list has shrunk, and no longer has that page.
      return get(url, { ...query, page: 1 });
    });
    await extend?.(page.items);
    return page;
  }

  function change(changes) {
    rememberQuery(Object.assign(state, { page: "" }, changes));
    clearTimeout(typing);
    typing = setTimeout(reload, "name" in changes ? TYPING_MS : 0);
  }

  function onSort(column) {
    const again = (state.sort || "name") === column.sort;
    change({ sort: column.sort, reversed: again ? !state.reversed : column.number });
  }

  function draw(page) {
    const several = vhosts.length > 1;
    const shown = several && !state.vhost ? columns.toSpliced(1, 0, VHOST_COLUMN) : columns;
    const filtered = state.name || state[toggle?.key];
    const order = { sort: state.sort || "name", reversed: state.reversed, onSort };
    const none = filtered ? "Nothing matches." : `There are no ${kind}.`;
    update(filters, several && vhostFilter(vhosts, state.vhost, (vhost) => change({ vhost })));
    update(body, table(shown, page.items, { none, order }));
    update(
      pager,
      pagerOf(page, (number) => change({ page: number })),
    );
  }

  const search = h("input", {
    type: "search",
    value: state.name,
    placeholder: "Search by name  ( / )",
    "aria-label": `Search ${kind}`,
    oninput: () => change({ name: search.value }),
  });
  const onToggle = (event) => change({ [toggle.key]: event.target.checked });
  const checkbox =
    toggle &&
    h("input", { type: "checkbox", checked: Boolean(state[toggle.key]), onchange: onToggle });
  const reload = visit.watch(load, draw);
  return [
    heading(title, null, action),
    h(
      "section.card",
      h("div.toolbar", search, filters, toggle && h("label.check", checkbox, toggle.label), pager),
      body,
    ),
  ];
}

function vhostFilter(vhosts, chosen, onChange) {
  return h(
    "select",
    { "aria-label": "Vhost", onchange: (event) => onChange(event.target.value) },
    h("option", { value: "" }, "All vhosts"),
    vhosts.map((vhost) => h("option", { value: vhost, selected: vhost === chosen }, vhost)),
  );
}

function pagerOf({ page, page_count: pages, items, filtered_count: total }, turnTo) {
  if (pages <= 1) return total > 0 && `${count(total)} in all`;
  const first = (page - 1) * PAGE_SIZE + 1;
  const turn = (label, number) => {
    const exists = number >= 1 && number <= pages;
    // Not `disabled`, which would drop the keyboard's focus on reaching the last page.
    const attributes = {
      "aria-disabled": String(!exists),
      onclick: () => exists && turnTo(number),
    };
    return h("button", attributes, label);
  };
  return [
    h("span", `${count(first)}–${count(first + items.length - 1)} of ${count(total)}`),
    turn("Previous", page - 1),
    turn("Next", page + 1),
  ];
}
