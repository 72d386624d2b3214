import { after, create, find, get, path, put } from "../api.js";
import { duration } from "../format.js";
import * as fields from "../parts/fields.js";
import { openForm, requestButton, vhostField } from "../parts/forms.js";
import { listPage } from "../parts/list.js";
import { isUp } from "../parts/masthead.js";
import { argumentFields } from "../parts/options.js";
import { countMissing, placement, stateOf, typeChip } from "../parts/safety.js";
import { figure, rateColumn } from "../parts/table.js";
import { queueLink } from "../parts/widgets.js";
import { href } from "../routes.js";

export const TYPES = [
  ["quorum", "Quorum", "A majority of its replicas holds each message."],
  ["mirrored", "Mirrored", "Every node holds each message."],
  ["classic", "Classic", "One node holds each message."],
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
  field("Dead letters", "messages_dead_lettering"),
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
    action: requestButton("Add queue", () => openAdd(visit), "primary"),
  });
}

async function openAdd(visit) {
  const nodes = (await get("nodes")).filter(isUp).map((node) => node.name);
  const [vhost, type] = [vhostField(visit), fields.select("Type", TYPES)];
  const unlessQuorum = (field) => fields.when(() => type.read() !== "quorum", field);
  const options = argumentFields(vhost.read);
  openForm(visit, {
    title: "Add queue",
    fields: {
      name: fields.objectName("Name"),
      vhost,
      type,
      node: fields.select("Leader's node", [["", "Any"], ...nodes]),
      durable: unlessQuorum(fields.checkbox("Durable: it outlives a restart", true)),
      auto_delete: unlessQuorum(fields.checkbox("Delete when its last consumer leaves")),
      arguments: options,
    },
    async submit({ name, vhost, node, ...queue }) {
      await create(path`queues/${vhost}/${name}`, { ...queue, node: node || undefined });
      const target = options.queueToAdd();
      if (target) await after("The queue was added", addIfMissing(vhost, target, queue.type));
      if (!visit.hasEnded) location.hash = href("queues", vhost, name);
      return "Queue added.";
    },
  });
}

async function addIfMissing(vhost, name, type) {
  const url = path`queues/${vhost}/${name}`;
  if (!(await find(url))) await put(url, { type });
}
