import { create, get, path } from "../api.js";
import { duration } from "../format.js";
import * as fields from "../parts/fields.js";
import { formButton, openForm, vhostField } from "../parts/forms.js";
import { listPage } from "../parts/list.js";
import { isUp } from "../parts/masthead.js";
import { countMissing, placement, stateOf, typeChip } from "../parts/safety.js";
import { figure, rateColumn } from "../parts/table.js";
import { queueLink } from "../parts/widgets.js";
import { currentRoute, href } from "../routes.js";

/** Policy keys. With `x-` in front, each is also a queue argument. */
export const QUEUE_OPTIONS = [
  "message-ttl",
  "expires",
  "max-length",
  "max-length-bytes",
  "overflow",
  "dead-letter-exchange",
  "dead-letter-routing-key",
  "delivery-limit",
  "retry-backoff",
  "dedup-window",
  "consumer-timeout",
];
const DECLARED_OPTIONS = ["max-priority", "single-active-consumer", "quorum-initial-group-size"];

export const TYPES = [
  ["quorum", "Quorum: a majority holds each message"],
  ["mirrored", "Mirrored: every node holds each message"],
  ["classic", "Classic: one node holds each message"],
];

const field = (title, key, show) => figure(title, (queue) => queue[key], key, show);

const COLUMNS = [
  { title: "Name", sort: "name", cell: (queue) => queueLink(queue.vhost, queue.name) },
  { title: "Type", sort: "type", cell: typeChip },
  { title: "State", sort: "state", cell: stateOf },
  { title: "Leader", sort: "leader", cell: placement },
  field("Ready", "messages_ready"),
  field("Delayed", "messages_delayed"),
  field("Unacked", "messages_unacknowledged"),
  field("Consumers", "consumers"),
  rateColumn("In", "publish"),
  rateColumn("Out", "deliver_get"),
  field("Oldest", "head_message_age_ms", duration),
];

export function queuesPage(visit) {
  return listPage(visit, {
    title: "Queues",
    kind: "queues",
    columns: COLUMNS,
    inVhosts: true,
    extend: async (queues) => countMissing(queues, await get("nodes")),
    toggle: { key: "unhealthy", label: "Only those that need attention" },
    action: formButton("Add queue", () => openAdd(visit)),
  });
}

async function openAdd(visit) {
  const nodes = (await get("nodes")).filter(isUp).map((node) => node.name);
  const suggestions = [...QUEUE_OPTIONS, ...DECLARED_OPTIONS].map((option) => `x-${option}`);
  openForm(visit, {
    title: "Add queue",
    fields: {
      name: fields.text("Name", { required: true }),
      vhost: await vhostField(currentRoute().query.get("vhost") ?? "/"),
      type: fields.wide(fields.select("Type", TYPES)),
      durability: fields.select("Durability", [
        ["durable", "Durable"],
        ["transient", "Transient"],
      ]),
      node: fields.select("Leader's node", [["", "Let the cluster choose"], ...nodes]),
      arguments: fields.keyValues("Arguments", { suggestions }),
      auto_delete: fields.checkbox("Delete when its last consumer leaves"),
    },
    async submit({ name, vhost, durability, node, ...queue }) {
      await create(path`queues/${vhost}/${name}`, {
        ...queue,
        durable: durability === "durable",
        node: node || undefined,
      });
      location.hash = href("queues", vhost, name);
      return "Queue added.";
    },
  });
}
