import { create, get, path, remove } from "../api.js";
import { h, update } from "../dom.js";
import { bindButton, bindingsTable, DELAYED, HASH } from "../parts/bindings.js";
import * as fields from "../parts/fields.js";
import { confirm, openForm, vhostField } from "../parts/forms.js";
import { joined, keyValues } from "../parts/key-values.js";
import { listPage } from "../parts/list.js";
import { openPublish } from "../parts/publish.js";
import {
  button,
  card,
  chip,
  empty,
  exchangeLink,
  flags,
  heading,
  inVhost,
  muted,
  name,
  pairs,
} from "../parts/widgets.js";
import { backToList, href } from "../routes.js";

const ROUTING_TYPES = [
  ["direct", "direct", "To the bindings whose key is the routing key."],
  ["topic", "topic", "To the bindings whose pattern matches the routing key."],
  ["fanout", "fanout", "To every binding."],
  ["headers", "headers", "To the bindings whose arguments match the headers."],
  [HASH, HASH, "To one binding, chosen by a hash. A binding's key is its weight."],
];
const TYPES = [...ROUTING_TYPES, [DELAYED, DELAYED, "Holds a message for its x-delay header."]];
const HASHED = [
  ["", "The routing key"],
  ["header", "A header"],
  ...["message_id", "correlation_id", "timestamp"],
];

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
  const action = button("Add exchange", () => openAdd(visit), "primary");
  return listPage(visit, {
    title: "Exchanges",
    kind: "exchanges",
    columns: COLUMNS,
    inVhosts: true,
    action,
  });
}

/** The arguments that some types need or understand, each shown only with such a type. */
function typeArguments(type) {
  const delayed = fields.when(
    () => type.read() === DELAYED,
    fields.wide(fields.select("Then routes as", ROUTING_TYPES)),
  );
  const hashed = fields.when(
    () => (delayed.read() ?? type.read()) === HASH,
    fields.select("Hash", HASHED),
  );
  const header = fields.when(() => hashed.read() === "header", fields.objectName("Header"));
  return fields.group({ delayed, hashed, header }, (chosen) => ({
    "x-delayed-type": chosen.delayed,
    "hash-header": chosen.header,
    "hash-property": (chosen.header === undefined && chosen.hashed) || undefined,
  }));
}

function openAdd(visit) {
  const type = fields.wide(fields.select("Type", TYPES));
  const offered = ["alternate-exchange"];
  const known = [...offered, "x-delayed-type", "hash-header", "hash-property"];
  openForm(visit, {
    title: "Add exchange",
    fields: {
      name: fields.objectName("Name"),
      vhost: vhostField(visit),
      type,
      arguments: joined(typeArguments(type), keyValues("Arguments", { offered, known })),
      durable: fields.wide(fields.checkbox("Durable", true)),
      auto_delete: fields.wide(fields.checkbox("Delete when its last binding goes")),
      internal: fields.wide(fields.checkbox("Internal: only other exchanges publish to it")),
    },
    async submit({ name, vhost, ...exchange }) {
      await create(path`exchanges/${vhost}/${name}`, exchange);
      if (!visit.hasEnded) location.hash = href("exchanges", vhost, name);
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
      vhost,
      consequence: "The exchange and its bindings go for good.",
      act: () => remove(url).then(() => backToList(visit)),
      done: "Exchange deleted.",
    });

  const load = () => Promise.all([get(url), bindings("source"), bindings("destination")]);
  visit.watch(load, ([exchange, outgoing, incoming]) => {
    const details = [
      chip(exchange.type, "quorum"),
      features(exchange),
      inVhost(vhost),
    ];
    const actions = [
      !exchange.internal && button("Publish", publish, "primary"),
      !exchangeName.startsWith("amq.") && button("Delete", destroy, "danger"),
    ];
    const bind = bindButton(visit, vhost, { source: exchange });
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
