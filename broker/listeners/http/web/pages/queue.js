import { get, path, post, remove } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, duration } from "../format.js";
import { bindButton, bindingsTable } from "../parts/bindings.js";
import { trafficCharts } from "../parts/chart.js";
import { describeRoute } from "../parts/dead-letters.js";
import { openDiscard } from "../parts/discard.js";
import * as fields from "../parts/fields.js";
import { confirm, openForm, requestButton } from "../parts/forms.js";
import { deleteStakes, lossNotices, purgeStakes } from "../parts/losses.js";
import { openPublish } from "../parts/publish.js";
import { messageReader } from "../parts/reading.js";
import { openRedrive } from "../parts/redrive.js";
import { replicaPicture } from "../parts/replicas.js";
import { countMissing, stateOf, typeChip, typeOf, unsynchronised } from "../parts/safety.js";
import { table } from "../parts/table.js";
import {
  button,
  card,
  chip,
  flags,
  heading,
  inVhost,
  name,
  notify,
  pairs,
  tiles,
} from "../parts/widgets.js";
import { backToList } from "../routes.js";
import { TYPES } from "./queues.js";

const CONSUMER_COLUMNS = [
  {
    title: "Tag",
    cell: (row) => [name(row.consumer_tag), " ", row.active === false && chip("waiting")],
  },
  { title: "User", cell: (row) => name(row.channel_details.user) },
  { title: "Node", cell: (row) => name(row.channel_details.node) },
  { title: "Acks", cell: (row) => (row.ack_required ? "manual" : "automatic") },
  {
    title: "Prefetch",
    number: true,
    cell: (row) => (row.prefetch_count ? count(row.prefetch_count) : "no limit"),
  },
];

export function queuePage(visit, vhost, queueName) {
  const url = path`queues/${vhost}/${queueName}`;
  const [top, bottom] = [h("div.stack"), h("div.stack")];
  const reader = messageReader(visit, vhost, queueName);
  // These go into the dialogs, where they keep up with the queue for as long as the user hesitates.
  const stakes = { purge: h("p"), delete: h("p") };
  const [picture, charts] = [replicaPicture(), trafficCharts()];
  const live = h("div.stack", { hidden: true }, picture.element, reader.element, charts.element);

  // A node that may be out of date tells how the queue is, but not how it is defined.
  const defined = (part) => !visit.login.stale && get(`${url}/${part}`);
  const load = () =>
    Promise.all([get(url), get("nodes"), defined("bindings"), defined("dead-letter-route")]);
  visit.watch(load, ([queue, nodes, bindings, route]) => {
    countMissing([queue], nodes);
    reader.follow(queue);
    update(stakes.purge, purgeStakes(queue));
    update(stakes.delete, deleteStakes(queue));
    const buttons = route && actions(visit, url, queue, reader, stakes);
    update(
      top,
      heading(name(queue.name), details(queue), buttons),
      lossNotices(queue, route),
      tiles(
        ["Ready", count(queue.messages_ready)],
        ["Delayed", count(queue.messages_delayed)],
        ["Unacked", count(queue.messages_unacknowledged)],
        ["Dead letters", count(queue.messages_dead_lettering)],
        ["Size", bytes(queue.message_bytes)],
        ["Oldest message", duration(queue.head_message_age_ms)],
        ["Consumers", count(queue.consumers)],
      ),
    );
    picture.draw(queue, nodes);
    charts.add(queue, queue);
    live.hidden = false;
    const key = (row) => [row.channel_details.name, row.consumer_tag];
    const bind = bindButton(visit, vhost, { destination: queue.name, destination_type: "queue" });
    update(
      bottom,
      h(
        "div.columns",
        card(
          "Consumers",
          table(CONSUMER_COLUMNS, queue.consumer_details ?? [], {
            none: queue.leader ? "No consumers." : "Not known without a leader.",
            key,
          }),
        ),
        bindings && card("Bindings", bindingsTable(visit, bindings, "source"), bind),
      ),
      route && card("Settings", settings(queue, route)),
    );
  });
  return [top, live, bottom];
}

const details = (queue) => [
  stateOf(queue),
  typeChip(queue),
  queue.converting && chip("converting", "warn"),
  chip(queue.durable ? "durable" : "transient"),
  flags(queue, { auto_delete: "auto-delete", exclusive: "exclusive" }),
  inVhost(queue.vhost),
];

const settings = (queue, route) =>
  h(
    "dl.facts.roomy",
    [h("dt", "Arguments"), h("dd", pairs(queue.arguments))],
    [h("dt", "Policy"), h("dd", queue.policy ? name(queue.policy) : "none")],
    queue.operator_policy && [h("dt", "Operator policy"), h("dd", name(queue.operator_policy))],
    [h("dt", "From policy"), h("dd", pairs(queue.effective_policy_definition))],
    [h("dt", "Dead letters"), h("dd", describeRoute(queue.vhost, route))],
  );

async function openConvert(visit, url, queue) {
  const { types } = await get(`${url}/convert`);
  const others = TYPES.filter(([type]) => type !== typeOf(queue) && types.includes(type));
  if (!others.length) throw new Error("It is auto-delete and must be mirrored, so no type fits.");
  openForm(visit, {
    title: "Convert queue",
    verb: "Convert",
    about: "It keeps its messages, bindings and consumers, and serves meanwhile.",
    fields: { type: fields.wide(fields.select("Type", others)) },
    submit: (values) => post(`${url}/convert`, values).then(() => "Conversion started."),
  });
}

function actions(visit, url, queue, reader, stakes) {
  const target = { vhost: queue.vhost, queue: queue.name };
  const order = (action, done) => async () => {
    await post(`${url}/actions`, { action });
    notify(done);
    visit.refresh();
  };
  const purge = () =>
    confirm(visit, {
      title: "Purge queue",
      subject: queue.name,
      vhost: queue.vhost,
      consequence: stakes.purge,
      act: () => remove(`${url}/contents`),
      done: "Purged.",
    });
  const destroy = () =>
    confirm(visit, {
      title: "Delete queue",
      subject: queue.name,
      vhost: queue.vhost,
      consequence: stakes.delete,
      act: () => remove(url).then(() => backToList(visit)),
      done: "Queue deleted.",
    });
  const isAdministrator = visit.login.tags.includes("administrator");
  const mayConvert = isAdministrator && queue.durable && !queue.exclusive;
  const syncing = Object.keys(queue.syncing).length > 0;
  const behind = queue.mirrored && unsynchronised(queue).length > 0;
  return [
    button("Publish", () => openPublish(visit, target), "primary"),
    button("Peek", reader.openPeek),
    requestButton("Get messages", reader.openGet),
    button("Redrive", () => openRedrive(visit, target)),
    mayConvert && requestButton("Convert", () => openConvert(visit, url, queue)),
    behind && !syncing && requestButton("Sync", order("sync", "Copying to the mirrors.")),
    behind && syncing && requestButton("Cancel sync", order("cancel_sync", "Sync cancelled.")),
    button("Discard", () => openDiscard(visit, target), "danger"),
    button("Purge", purge, "danger"),
    button("Delete", destroy, "danger"),
  ];
}
