// The bindings of a queue or an exchange.

import { get, path, post, remove } from "../api.js";
import * as fields from "./fields.js";
import { confirm, formButton, openForm } from "./forms.js";
import { actionsColumn, table } from "./table.js";
import { button, chip, exchangeLink, muted, name, pairs, queueLink } from "./widgets.js";

const ROWS_MAX = 200;

const urlOf = ({ vhost, source, destination_type: type, destination }) =>
  path`bindings/${vhost}/e/${source}/${type[0]}/${destination}`;

const SOURCE = { title: "From", cell: (row) => exchangeLink(row.vhost, row.source) };
const DESTINATION = {
  title: "To",
  cell: ({ vhost, destination, destination_type: type }) =>
    type === "queue"
      ? queueLink(vhost, destination)
      : [exchangeLink(vhost, destination), " ", chip("exchange")],
};

/** `side` is the end to show: "source" or "destination". */
export function bindingsTable(visit, bindings, side) {
  const unbind = (binding) =>
    confirm(visit, {
      title: "Unbind",
      subject: `${binding.source} → ${binding.destination}`,
      consequence: [
        "Messages stop taking this route, whose key is “",
        name(binding.routing_key),
        "”.",
      ],
      act: async () => remove(`${urlOf(binding)}/${path`${binding.properties_key}`}`),
      done: "Unbound.",
    });
  const columns = [
    side === "source" ? SOURCE : DESTINATION,
    { title: "Routing key", cell: (row) => (row.routing_key ? name(row.routing_key) : muted()) },
    { title: "Arguments", cell: (row) => pairs(row.arguments) },
    actionsColumn((row) => row.source !== "" && button("Unbind", () => unbind(row), "danger")),
  ];
  const key = (row) => [row.source, row.destination_type, row.destination, row.properties_key];
  const hidden = bindings.length - ROWS_MAX;
  return [
    table(columns, bindings.slice(0, ROWS_MAX), { none: "No bindings.", key }),
    hidden > 0 && muted(`And ${hidden} more: see “broker binding list”.`),
  ];
}

/** `known` is the end that the page is about: { source }, or { destination, destination_type }. */
export function bindButton(visit, vhost, known) {
  async function otherEnd() {
    if (known.source) {
      return {
        destination: fields.text("To", { required: true }),
        destination_type: fields.select("Kind", ["queue", "exchange"]),
      };
    }
    const exchanges = await get(path`exchanges/${vhost}`, { columns: "name" });
    const names = exchanges.map((exchange) => exchange.name).filter(Boolean);
    return { source: fields.wide(fields.select("From exchange", names)) };
  }
  const open = async () =>
    openForm(visit, {
      title: "Add binding",
      fields: {
        ...(await otherEnd()),
        routing_key: fields.wide(fields.text("Routing key")),
        arguments: fields.keyValues("Arguments", { suggestions: ["x-match"] }),
      },
      async submit({ routing_key, arguments: args, ...ends }) {
        await post(urlOf({ vhost, ...known, ...ends }), { routing_key, arguments: args });
        return "Bound.";
      },
    });
  return formButton("Add binding", open, "");
}
