// The fields for a queue's arguments and for a policy's definition, which share most of their keys.

import { deadLetterFields, routeDoubts } from "./dead-letters.js";
import * as fields from "./fields.js";
import { joined, keyValues } from "./key-values.js";

// Policy keys. With `x-` in front, each is also a queue argument.
const LIMITS = {
  "max-length": ["Most messages", 0],
  "max-length-bytes": ["Most bytes", 0],
  "message-ttl": ["Message TTL (ms)", 0],
  expires: ["Delete if unused for (ms)", 1],
  "delivery-limit": ["Delivery limit", -1],
};
const OTHERS = [
  "dead-letter-strategy",
  "retry-backoff",
  "dedup-window",
  "consumer-timeout",
  "queue-leader-locator",
];
const DECLARED = ["max-priority", "single-active-consumer", "quorum-initial-group-size"];
// These are understood too, but have fields of their own or are there for RabbitMQ's sake.
const NOT_OFFERED = [
  ...Object.keys(LIMITS),
  ...["overflow", "dead-letter-exchange", "dead-letter-routing-key", "queue-type"],
  ...["queue-master-locator", "queue-mode", "queue-version"],
  ...["max-in-memory-length", "max-in-memory-bytes"],
  ...["delayed-retry-type", "delayed-retry-min", "delayed-retry-max"],
];
const OVERFLOWS = [
  ["", "Not set", "By default a full queue drops its oldest."],
  ["drop-head", "Drop the oldest"],
  ["reject-publish", "Refuse new ones"],
  ["reject-publish-dlx", "Refuse, dead-letter"],
];
const MIRROR_MODES = [
  ["", "Not set"],
  ["all", "On every node", "A policy that mirrors never reaches a quorum queue."],
  ["exactly", "On some nodes", "A policy that mirrors never reaches a quorum queue."],
  ["nodes", "On named nodes", "A policy that mirrors never reaches a quorum queue."],
];
const PROMOTIONS = [
  ["", "Not set"],
  ["when-synced", "Only a synced one"],
  ["always", "Any mirror", "This can lose messages."],
];

function optional(label, options, value) {
  const field = fields.select(label, options, { value });
  return { ...field, read: () => field.read() || undefined };
}

/** Each of these reads as a part of a table, and lists the `keys` that it stands for. */
const part = (byKey, combine) => ({ ...fields.group(byKey, combine), keys: Object.keys(byKey) });

function limitFields(prefix, value) {
  const unset = { required: false, placeholder: "none" };
  const limit = ([key, [label, min]]) => [
    prefix + key,
    fields.integer(label, { ...unset, min, value: value[prefix + key] }),
  ];
  const overflow = optional("When full", OVERFLOWS, value[`${prefix}overflow`]);
  return part({
    ...Object.fromEntries(Object.entries(LIMITS).map(limit)),
    [`${prefix}overflow`]: overflow,
  });
}

function mirrorFields(value, nodes, operator) {
  const mode = fields.wide(optional("Mirroring", MIRROR_MODES, value["ha-mode"]));
  const paramsOf = (wanted) => (value["ha-mode"] === wanted ? value["ha-params"] : undefined);
  const only = (wanted, field) => fields.when(() => mode.read() === wanted, field);
  const choice = (key, label, options) => ({
    [key]: fields.when(mode.read, optional(label, options, value[key])),
  });
  const copies = { min: 1, value: paramsOf("exactly") ?? 2, hint: "The master counts as one." };
  const batch = { min: 1, required: false, value: value["ha-sync-batch-size"] };
  return part({
    "ha-mode": mode,
    "ha-params": fields.group(
      {
        count: only("exactly", fields.integer("Replicas", copies)),
        names: only("nodes", fields.checkboxes("Nodes", nodes, paramsOf("nodes"))),
      },
      ({ count, names }) => count ?? names,
    ),
    ...choice("ha-sync-mode", "Sync new mirrors", [["", "Not set"], "automatic", "manual"]),
    ...(!operator && {
      ...choice("ha-promote-on-failure", "Promote after a failure", PROMOTIONS),
      ...choice("ha-promote-on-shutdown", "Promote after a shutdown", PROMOTIONS),
    }),
    // It does nothing here, so it is shown only in a policy that came with it.
    ...(batch.value && {
      "ha-sync-batch-size": fields.when(mode.read, fields.integer("Sync batch size", batch)),
    }),
  });
}

/** Also warns of dead letters that would go nowhere, however their target was entered. */
function tableOf(parts, vhostOf, prefix, isTargetComing = () => false) {
  const table = joined(...parts);
  const route = () => (isTargetComing() ? [] : routeDoubts(vhostOf(), prefix, table.read()));
  return { ...table, doubts: async () => [...(await table.doubts()), ...(await route())] };
}

/** `queueToAdd()` is the dead-letter queue that the user wants added with this one, if any. */
export function argumentFields(vhostOf) {
  const prefixed = (keys) => keys.map((key) => `x-${key}`);
  const offered = prefixed([...OTHERS, ...DECLARED]);
  const known = [...offered, ...prefixed(NOT_OFFERED)];
  const others = keyValues("Other arguments", { offered, known });
  const route = deadLetterFields(vhostOf, "x-");
  const add = fields.checkbox("Add that queue if it does not exist");
  const isToQueue = () => route.mode.read() === "queue";
  const queueToAdd = () => isToQueue() && add.read() && route.read()["x-dead-letter-routing-key"];
  const offer = { ...fields.when(isToQueue, add), read() {} };
  const parts = [limitFields("x-", {}), route, offer, others];
  return { ...tableOf(parts, vhostOf, "x-", queueToAdd), queueToAdd };
}

/** An operator policy can set only limits and mirroring. */
export function definitionFields(vhostOf, value, { nodes, operator }) {
  const parts = [limitFields("", value), mirrorFields(value, nodes, operator)];
  if (!operator) parts.push(deadLetterFields(vhostOf, "", value));
  const covered = parts.flatMap((each) => each.keys);
  const rest = Object.entries(value).filter(([key]) => !covered.includes(key));
  if (!operator || rest.length) {
    const offered = operator ? [] : [...OTHERS, "alternate-exchange"];
    parts.push(keyValues("Other settings", { offered, value: Object.fromEntries(rest) }));
  }
  return tableOf(parts, vhostOf, "");
}
