// Publishing a message by hand, and getting or peeking at some to read.

import { path, post } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, plural } from "../format.js";
import * as fields from "./fields.js";
import { openForm } from "./forms.js";
import { button, card, chip, exchangeLink, name, pairs } from "./widgets.js";

const SHOWN_BYTES_MAX = 50_000;
const ENCODINGS = [
  ["string", "Text"],
  ["base64", "Base64"],
];

/** With a `queue`, it goes there through the default exchange. */
export function openPublish(visit, { vhost, exchange = "amq.default", queue }) {
  openForm(visit, {
    title: "Publish a message",
    verb: "Publish",
    about: ["To ", name(queue ?? exchange)],
    fields: {
      ...(queue ? {} : { routing_key: fields.wide(fields.text("Routing key")) }),
      payload: fields.wide(fields.textarea("Body")),
      payload_encoding: fields.select("Encoding", ENCODINGS),
      content_type: fields.text("Content type", { placeholder: "optional" }),
      delay: fields.integer("Delay (ms)", { min: 0, required: false, placeholder: "none" }),
      order_key: fields.text("Order key", { placeholder: "optional" }),
      message_id: fields.wide(fields.text("Message id", { placeholder: "optional" })),
      headers: fields.keyValues("Headers"),
      persistent: fields.checkbox("Persistent", true),
    },
    async submit({ headers, content_type, delay, order_key, message_id, persistent, ...message }) {
      const properties = { delivery_mode: persistent ? 2 : 1 };
      if (content_type) properties.content_type = content_type;
      if (message_id) properties.message_id = message_id;
      if (delay) headers["x-delay"] = delay;
      if (order_key) headers["x-order-key"] = order_key;
      if (Object.keys(headers).length) properties.headers = headers;
      const url = path`exchanges/${vhost}/${exchange}/publish`;
      const { routed } = await post(url, { routing_key: queue, ...message, properties });
      if (!routed) throw new Error("The message reached no queue, so it was dropped.");
      return "Published.";
    },
  });
}

const ACK_MODES = [
  ["ack_requeue_true", "Put them back"],
  ["ack_requeue_false", "Remove them"],
  ["reject_requeue_false", "Reject them (dead-letter or drop)"],
];

/** Shows what it gets in `target`. */
export function openGet(visit, { vhost, queue }, target) {
  openForm(visit, {
    title: "Get messages",
    verb: "Get",
    about: "This is a delivery: a message that is put back is marked as redelivered.",
    fields: {
      count: fields.integer("How many", { value: 1, min: 1, max: 100 }),
      ackmode: fields.select("Afterwards", ACK_MODES),
    },
    async submit(values) {
      // A message that is removed is shown whole, since this is the last that anyone sees of it.
      const truncate = values.ackmode === "ack_requeue_true" ? SHOWN_BYTES_MAX : undefined;
      const url = path`queues/${vhost}/${queue}/get`;
      const messages = await post(url, { ...values, encoding: "auto", truncate });
      if (!messages.length) return "The queue has no message ready.";
      show(target, vhost, messages, truncate);
      return `Got ${plural(messages.length, "message")}.`;
    },
  });
}

/** Shows what it sees in `target`. */
export function openPeek(visit, { vhost, queue }, target) {
  openForm(visit, {
    title: "Peek",
    about: "Reads the messages that no consumer holds, and leaves them as they are.",
    fields: {
      count: fields.integer("How many", { value: 10, min: 1, max: 100 }),
      position: fields.integer("From position", { value: 0, min: 0 }),
    },
    async submit(values) {
      const url = path`queues/${vhost}/${queue}/peek`;
      const messages = await post(url, { ...values, truncate: SHOWN_BYTES_MAX });
      if (!messages.length) {
        update(target);
        return `No message waits at position ${count(values.position)}.`;
      }
      show(target, vhost, messages, SHOWN_BYTES_MAX);
      return `Peeked at ${plural(messages.length, "message")}.`;
    },
  });
}

function show(target, vhost, messages, truncate) {
  const list = h(
    "ol.messages",
    messages.map((each) => message(vhost, each, truncate)),
  );
  const hide = button("Hide", () => update(target));
  target.replaceChildren(card("Messages", list, hide));
  target.scrollIntoView({ block: "nearest" });
}

const STATES = { ready: ["ready", "good"], behind: ["behind its key"], delayed: ["delayed"] };

function message(vhost, got, truncate) {
  const { headers, ...properties } = got.properties;
  const labelled = (label, table) =>
    Object.keys(table ?? {}).length > 0 && h("div.details", label, pairs(table));
  return h(
    "li",
    h(
      "div.details",
      got.state && [h("strong", `#${count(got.position)}`), chip(...STATES[got.state])],
      h("span", "Exchange ", exchangeLink(vhost, got.exchange)),
      h("span", "Routing key ", name(got.routing_key)),
      h("span", bytes(got.payload_bytes)),
      got.redelivered && chip("redelivered", "warn"),
      got.payload_encoding === "base64" && chip("shown in base64"),
      got.payload_bytes > truncate && chip(`only the first ${bytes(truncate)}`, "warn"),
    ),
    labelled("Properties", properties),
    labelled("Headers", headers),
    h("pre", { tabindex: 0 }, got.payload),
  );
}
