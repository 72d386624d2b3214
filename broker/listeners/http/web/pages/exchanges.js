import { create, get, path, remove } from "../api.js";
import { h, update } from "../dom.js";
import { bindButton, bindingsTable } from "../parts/bindings.js";
import * as fields from "../parts/fields.js";
import { confirm, formButton, openForm, vhostField } from "../parts/forms.js";
import { listPage } from "../parts/list.js";
import { openPublish } from "../parts/messages.js";
import {
  button,
  card,
  chip,
  empty,
  exchangeLink,
  flags,
  heading,
  muted,
  name,
  pairs,
} from "../parts/widgets.js";
import { currentRoute, href } from "../routes.js";

const features = (exchange) => [
  chip(exchange.durable ? "durable" : "transient"),
  flags(exchange, { auto_delete: "auto-delete", internal: "internal" }),
];

const COLUMNS = [
  { title: "Name", sort: "name", cell: (row) => exchangeLink(row.vhost, row.name) },
  { title: "Type", sort: "type", cell: (row) => row.type },
  { title: "Features", cell: (row) => h("span.placement", features(row)) },
  { title: "Arguments", cell: (row) => pairs(row.arguments) },
  { title: "Policy", cell: (row) => (row.policy ? name(row.policy) : muted()) },
];

export function exchangesPage(visit) {
  const action = formButton("Add exchange", () => openAdd(visit));
  return listPage(visit, {
    title: "Exchanges",
    kind: "exchanges",
    columns: COLUMNS,
    inVhosts: true,
    action,
  });
}

async function openAdd(visit) {
  openForm(visit, {
    title: "Add exchange",
    fields: {
      name: fields.text("Name", { required: true }),
      vhost: await vhostField(currentRoute().query.get("vhost") ?? "/"),
      type: fields.wide(fields.select("Type", ["direct", "topic", "fanout", "headers", "x-consistent-hash", "x-delayed-message"])),
      arguments: fields.keyValues("Arguments", { suggestions: ["alternate-exchange"] }),
      durable: fields.wide(fields.checkbox("Durable", true)),
      auto_delete: fields.wide(fields.checkbox("Delete when its last binding goes")),
      internal: fields.wide(fields.checkbox("Internal: only other exchanges publish to it")),
    },
    async submit({ name, vhost, ...exchange }) {
      await create(path`exchanges/${vhost}/${name}`, exchange);
      location.hash = href("exchanges", vhost, name);
      return "Exchange added.";
    },
  });
}

export function exchangePage(visit, vhost, exchangeName) {
  const url = path`exchanges/${vhost}/${exchangeName}`;
  const isDefault = exchangeName === "amq.default";
  const body = h("div.stack");
  const bindings = (side) => (isDefault ? [] : get(`${url}/bindings/${side}`));
  const publish = () => openPublish(visit, { vhost, exchange: exchangeName });
  const destroy = () =>
    confirm(visit, {
      title: "Delete exchange",
      subject: exchangeName,
      consequence: "The exchange and its bindings go for good.",
      act: () => remove(url).then(() => location.replace(href("exchanges"))),
      done: "Exchange deleted.",
    });

  const load = () => Promise.all([get(url), bindings("source"), bindings("destination")]);
  visit.watch(load, ([exchange, outgoing, incoming]) => {
    const details = [
      chip(exchange.type, "quorum"),
      features(exchange),
      h("span", "in vhost ", name(vhost)),
    ];
    const actions = [
      !exchange.internal && button("Publish", publish, "primary"),
      !exchangeName.startsWith("amq.") && button("Delete", destroy, "danger"),
    ];
    const bind = bindButton(visit, vhost, { source: exchangeName });
    update(
      body,
      heading(name(exchange.name || "(default)"), details, actions),
      isDefault
        ? card("Routes to", empty("The queue whose name is the routing key."))
        : card("Routes to", bindingsTable(visit, outgoing, "destination"), bind),
      incoming.length > 0 && card("Receives from", bindingsTable(visit, incoming, "source")),
      Object.keys(exchange.arguments).length > 0 && card("Arguments", pairs(exchange.arguments)),
    );
  });
  return [body];
}
