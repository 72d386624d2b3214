// A column is { title, cell(row), number?, sort? }, where `sort` is the API's name for the field.

import { h } from "../dom.js";
import * as format from "../format.js";
import { empty, muted } from "./widgets.js";

/** A column of figures. Zeros recede, so that the eye finds what is busy. */
export const figure = (title, valueOf, sort, show = format.count) => ({
  title,
  sort,
  number: true,
  cell: (row) => (valueOf(row) ? show(valueOf(row)) : muted(show(valueOf(row)))),
});

export const rateColumn = (title, counter) =>
  figure(
    title,
    (row) => format.rateOf(row, counter),
    `message_stats.${counter}_details.rate`,
    format.rate,
  );

export const actionsColumn = (buttons) => ({
  title: h("span.unseen", "Actions"),
  number: true,
  cell: (row) => h("div.row-actions", buttons(row)),
});

const byName = (row) => [row.vhost, row.name];

/** `order` is { sort, reversed, onSort(column) } for a table that can be sorted. */
export function table(columns, rows, { none, key = byName, order }) {
  if (!rows.length) return empty(none);
  const classOf = (column) => Boolean(column.number) && "number";
  const head = (column) => {
    const sortable = order && column.sort;
    const direction = order?.reversed ? "descending" : "ascending";
    const sorted = Boolean(sortable) && order.sort === column.sort && direction;
    return h(
      "th",
      { scope: "col", class: classOf(column), "aria-sort": sorted },
      sortable ? h("button", { onclick: () => order.onSort(column) }, column.title) : column.title,
    );
  };
  // On a phone a row is a card, where each cell carries its column's title.
  const cell = (row, column) => {
    const label = typeof column.title === "string" && column.title;
    return h("td", { class: classOf(column), "data-label": label }, column.cell(row));
  };
  const line = (row) =>
    h(
      "tr",
      { "data-key": JSON.stringify(key(row)) },
      columns.map((column) => cell(row, column)),
    );
  return h(
    "div.scroll",
    h("table", h("thead", h("tr", columns.map(head))), h("tbody", rows.map(line))),
  );
}
