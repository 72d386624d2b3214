// The bindings of a queue or an exchange.

import { get, path, post, remove } from "../api.js";
import * as fields from "./fields.js";
import { confirm, openForm, requestButton } from "./forms.js";
import { joined, keyValues } from "./key-values.js";
import { nameField } from "./names.js";
import { actionsColumn, table } from "./table.js";
import { button, chip, exchangeLink, muted, name, pairs, queueLink } from "./widgets.js";

export const [HASH, DELAYED] = ["x-consistent-hash", "x-delayed-message"];
const ROWS_MAX = 200;
const WEIGHT_MAX = 1_000_000;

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
      vhost: binding.vhost,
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

const routingTypeOf = (exchange) =>
  exchange.type === DELAYED ? exchange.arguments["x-delayed-type"] : exchange.type;

/** `known` is the page's end: { source: exchange }, or { destination, destination_type }. */
export function bindButton(visit, vhost, known) {
  async function open() {
    const sources = known.source
      ? [known.source]
      : await get(path`exchanges/${vhost}`, { columns: "name,type,arguments" });
    const byName = new Map(sources.filter((it) => it.name).map((it) => [it.name, it]));
    const source = fields.wide(fields.select("From exchange", [...byName.keys()]));
    const routesBy = (type) => () => routingTypeOf(byName.get(source.read())) === type;
    const kind = fields.select("Kind", ["queue", "exchange"]);
    const to = (type) =>
      fields.when(
        () => kind.read() === type,
        nameField(`To ${type}`, `${type}s`, () => vhost),
      );
    const weight = { min: 1, max: WEIGHT_MAX, value: 1, hint: "Its share of the messages." };
    const match = fields.select("Match", ["all", "any", "all-with-x", "any-with-x"]);
    openForm(visit, {
      title: "Add binding",
      fields: {
        ...(known.source ? { kind, queue: to("queue"), exchange: to("exchange") } : { source }),
        weight: fields.when(routesBy(HASH), fields.wide(fields.integer("Weight", weight))),
        key: fields.when(
          () => !routesBy(HASH)(),
          fields.wide(fields.objectName("Routing key", { required: false })),
        ),
        args: joined(
          fields.group({ "x-match": fields.when(routesBy("headers"), match) }),
          keyValues("Arguments"),
        ),
      },
      async submit({ kind, queue, exchange, weight, key, args }) {
        const url = urlOf({
          vhost,
          source: source.read(),
          destination: known.destination ?? queue ?? exchange,
          destination_type: known.destination_type ?? kind,
        });
        await post(url, { routing_key: key ?? String(weight), arguments: args });
        return "Bound.";
      },
    });
  }
  return requestButton("Add binding", open);
}
