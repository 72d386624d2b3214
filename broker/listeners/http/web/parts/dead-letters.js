// Choosing where dead letters go, and saying where they do.

import { get, path } from "../api.js";
import { h } from "../dom.js";
import * as fields from "./fields.js";
import { nameField } from "./names.js";
import { exchangeLink, name, queueLink } from "./widgets.js";

const keysWith = (prefix) => [`${prefix}dead-letter-exchange`, `${prefix}dead-letter-routing-key`];

/** Why a route from the API leads nowhere, if it does. */
export function deadEnd({ target, exchange, routing_key: key }) {
  const subject = ["The dead-letter exchange ", name(exchange)];
  if (target === "no_exchange") return [subject, " does not exist"];
  if (target !== "no_queue") return null;
  return exchange
    ? [subject, " routes them to no queue"]
    : ["The dead-letter queue ", name(key), " does not exist"];
}

/** What becomes of a queue's dead letters, as a sentence. */
export function describeRoute(vhost, route) {
  if (route.target === "none") return "Dead letters are dropped: the queue has no target for them.";
  const unrouted = route.keeps_unroutable ? "wait here" : "are lost";
  if (route.target === "per_message") {
    const exchange = exchangeLink(vhost, route.exchange);
    return ["Dead letters go to the exchange ", exchange, `. Unroutable ones ${unrouted}.`];
  }
  return route.target === "queues"
    ? ["Dead letters go to ", queueLinks(vhost, route.queues), "."]
    : [deadEnd(route), `, so dead letters ${unrouted}.`];
}

export const queueLinks = (vhost, queues) =>
  h(
    "span",
    queues.map((queue, at) => [at > 0 && ", ", queueLink(vhost, queue)]),
  );

/** Reads as a part of a table, whose keys have this `prefix`. `value` is that table so far. */
export function deadLetterFields(vhostOf, prefix, value = {}) {
  const [EXCHANGE, KEY] = keysWith(prefix);
  const isToQueue = value[EXCHANGE] === "" && KEY in value;
  const choices = [
    ["", "Not set", "With no target, a message that is rejected, expires or overflows is dropped."],
    ["queue", "Go to a queue"],
    ["exchange", "Go to an exchange"],
  ];
  const chosen = isToQueue ? "queue" : EXCHANGE in value ? "exchange" : "";
  const mode = fields.wide(fields.select("Dead letters", choices, { value: chosen }));
  const named = (label, kind, attributes) => nameField(label, kind, vhostOf, attributes);
  const only = (wanted, field) => fields.when(() => mode.read() === wanted, field);
  const route = fields.group(
    {
      mode,
      queue: only(
        "queue",
        fields.wide(named("Dead-letter queue", "queues", { value: value[KEY] })),
      ),
      exchange: only(
        "exchange",
        named("Dead-letter exchange", "exchanges", {
          value: value[EXCHANGE],
          required: value[EXCHANGE] !== "",
        }),
      ),
      key: only(
        "exchange",
        fields.text("Dead-letter routing key", { value: value[KEY], placeholder: "its own" }),
      ),
    },
    ({ queue, exchange, key }) =>
      queue === undefined
        ? { [EXCHANGE]: exchange, [KEY]: key || undefined }
        : { [EXCHANGE]: "", [KEY]: queue },
  );
  return { ...route, mode, keys: EXCHANGE in value ? [EXCHANGE, KEY] : [] };
}

/** Warns if a table's dead letters would reach no queue. */
export async function routeDoubts(vhost, prefix, table) {
  const [exchange, key] = keysWith(prefix).map((each) => table[each]);
  if (typeof exchange !== "string") return [];
  const query = fields.withoutUndefined({ exchange, routing_key: key });
  const problem = deadEnd(await get(path`dead-letter-route/${vhost}`, query));
  return problem ? [[problem, ". Until that changes, dead letters have nowhere to go."]] : [];
}
