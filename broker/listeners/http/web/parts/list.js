// A page that lists one kind of object. The node searches, sorts and pages, so the browser
// handles one screenful however many there are.

import { get, path } from "../api.js";
import { h, update } from "../dom.js";
import { count } from "../format.js";
import { currentRoute, rememberQuery } from "../routes.js";
import { table } from "./table.js";
import { heading, name, notify } from "./widgets.js";

const PAGE_SIZE = 50;
const TYPING_MS = 120;
const VHOST_COLUMN = { title: "Vhost", sort: "vhost", cell: (row) => name(row.vhost) };

/**
 * `kind` is the API's collection. `inVhosts` adds a vhost column and filter where there are
 * several. `toggle` is { key, label } of a yes-or-no filter. `extend(rows)` adds to loaded rows.
 * `searchedBy` says what the node's search looks at, if that is more than names.
 */
export function listPage(visit, options) {
  const { title, details, kind, columns, action, inVhosts, toggle, extend } = options;
  const state = Object.fromEntries(currentRoute().query);
  const [filters, body, pager] = [h("span"), h("div"), h("div.pager")];
  const vhosts = () => (inVhosts ? visit.login.vhosts : []);
  let typing;
  rememberQuery(state);

  async function load() {
    const url = state.vhost && inVhosts ? `${kind}/${path`${state.vhost}`}` : kind;
    const query = { page: state.page || 1, page_size: PAGE_SIZE, name: state.name ?? "" };
    query.sort = state.sort || "name";
    query.sort_reverse = Boolean(state.reversed);
    if (toggle && state[toggle.key]) query[toggle.key] = true;
    const page = await get(url, query).catch((error) => {
      // The vhost has gone, or the list has shrunk and no longer has that page.
      const hasGone = state.vhost && !vhosts().includes(state.vhost);
      if (!hasGone && !(error.code === "bad_request" && state.page)) throw error;
      if (visit.hasEnded) throw error;
      if (hasGone) notify(`There is no vhost ${state.vhost} for you now, so all are listed.`);
      rememberQuery(Object.assign(state, { page: "" }, hasGone && { vhost: "" }));
    });
    if (!page) return load();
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
    const several = vhosts().length > 1 || Boolean(inVhosts && state.vhost);
    const shown = several && !state.vhost ? columns.toSpliced(1, 0, VHOST_COLUMN) : columns;
    const filtered = state.name || state[toggle?.key];
    const order = { sort: state.sort || "name", reversed: state.reversed, onSort };
    const none = filtered ? "Nothing matches." : `There are no ${title.toLowerCase()}.`;
    update(filters, several && vhostFilter(vhosts(), state.vhost, (vhost) => change({ vhost })));
    update(body, table(shown, page.items, { none, order }));
    update(
      pager,
      pagerOf(page, (number) => change({ page: number })),
    );
  }

  const search = h("input", {
    type: "search",
    value: state.name,
    placeholder: `Search by ${options.searchedBy ?? "name"}  ( / )`,
    "aria-label": `Search ${kind}`,
    oninput: () => change({ name: search.value }),
  });
  const onToggle = (event) => change({ [toggle.key]: event.target.checked });
  const checkbox =
    toggle &&
    h("input", { type: "checkbox", checked: Boolean(state[toggle.key]), onchange: onToggle });
  const reload = visit.watch(load, draw);
  return [
    heading(title, details, action),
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
    vhosts.map((vhost) =>
      h("option", { value: vhost, selected: vhost === chosen, "data-key": vhost }, vhost),
    ),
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
