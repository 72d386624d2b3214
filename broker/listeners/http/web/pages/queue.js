import { get, path, post, remove } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, duration, plural } from "../format.js";
import { bindButton, bindingsTable } from "../parts/bindings.js";
import { trafficCharts } from "../parts/chart.js";
import * as fields from "../parts/fields.js";
import { confirm, formButton, openForm } from "../parts/forms.js";
import { openGet, openPeek, openPublish } from "../parts/messages.js";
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
  name,
  notify,
  pairs,
  tiles,
} from "../parts/widgets.js";
import { href } from "../routes.js";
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
  const [top, messages, bottom] = [h("div.stack"), h("div"), h("div.stack")];
  const [picture, charts] = [replicaPicture(), trafficCharts()];
  const live = h("div.stack", { hidden: true }, picture.element, messages, charts.element);

  const load = () => Promise.all([get(url), get(`${url}/bindings`), get("nodes")]);
  visit.watch(load, ([queue, bindings, nodes]) => {
    countMissing([queue], nodes);
    const lost = queue.messages_lost;
    update(
      top,
      heading(name(queue.name), details(queue), actions(visit, url, queue, messages)),
      lost > 0 &&
        h(
          "p.problem",
          `${plural(lost, "message was", "messages were")} lost: no replica that survived had them.`,
        ),
      tiles(
        ["Ready", count(queue.messages_ready)],
        ["Delayed", count(queue.messages_delayed)],
        ["Unacked", count(queue.messages_unacknowledged)],
        ["Dead-lettering", count(queue.messages_dead_lettering)],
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
        card("Bindings", bindingsTable(visit, bindings, "source"), bind),
      ),
      card("Settings", settings(queue)),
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
  h("span", "in vhost ", name(queue.vhost)),
];

const settings = (queue) =>
  h(
    "dl.facts.roomy",
    [h("dt", "Arguments"), h("dd", pairs(queue.arguments))],
    [h("dt", "Policy"), h("dd", queue.policy ? name(queue.policy) : "none")],
    [h("dt", "From policy"), h("dd", pairs(queue.effective_policy_definition))],
  );

function actions(visit, url, queue, messages) {
  const target = { vhost: queue.vhost, queue: queue.name };
  const order = (action, done) => async () => {
    await post(`${url}/actions`, { action });
    notify(done);
    visit.refresh();
  };
  const others = TYPES.filter(([type]) => type !== typeOf(queue));
  const convert = () =>
    openForm(visit, {
      title: "Convert queue",
      verb: "Convert",
      about: "It keeps its messages, bindings and consumers, and serves meanwhile.",
      fields: { type: fields.wide(fields.select("Type", others)) },
      submit: (values) => post(`${url}/convert`, values).then(() => "Conversion started."),
    });
  const waiting = queue.leader && queue.messages_ready + queue.messages_delayed;
  const purge = () =>
    confirm(visit, {
      title: "Purge queue",
      subject: queue.name,
      consequence: `Every ready or delayed message is dropped for good. There are ${count(waiting)} now.`,
      act: () => remove(`${url}/contents`),
      done: "Purged.",
    });
  const destroy = () =>
    confirm(visit, {
      title: "Delete queue",
      subject: queue.name,
      consequence: "The queue, its bindings and all its messages go for good.",
      act: () => remove(url).then(() => location.replace(href("queues"))),
      done: "Queue deleted.",
    });
  const syncing = Object.keys(queue.syncing).length > 0;
  const behind = queue.mirrored && unsynchronised(queue).length > 0;
  return [
    button("Publish", () => openPublish(visit, target), "primary"),
    button("Peek", () => openPeek(visit, target, messages)),
    button("Get messages", () => openGet(visit, target, messages)),
    button("Redrive", () => openRedrive(visit, target)),
    queue.durable && !queue.exclusive && button("Convert", convert),
    behind && !syncing && formButton("Sync", order("sync", "Copying to the mirrors."), ""),
    behind && syncing && formButton("Cancel sync", order("cancel_sync", "Sync cancelled."), ""),
    button("Purge", purge, "danger"),
    button("Delete", destroy, "danger"),
  ];
}
