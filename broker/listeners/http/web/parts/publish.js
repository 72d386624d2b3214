// Publishing a message by hand.

import { path, post } from "../api.js";
import * as fields from "./fields.js";
import { openForm } from "./forms.js";
import { keyValues } from "./key-values.js";
import { inVhost, name } from "./widgets.js";

const ENCODINGS = [
  ["string", "Text"],
  ["base64", "Base64"],
];

/** With a `queue`, it goes there through the default exchange. */
export function openPublish(visit, { vhost, exchange = "amq.default", queue }) {
  openForm(visit, {
    title: "Publish a message",
    verb: "Publish",
    about: ["To ", name(queue ?? exchange), " ", inVhost(vhost)],
    fields: {
      ...(queue ? {} : { routing_key: fields.wide(fields.text("Routing key")) }),
      payload: fields.wide(fields.textarea("Body")),
      payload_encoding: fields.select("Encoding", ENCODINGS),
      content_type: fields.text("Content type", { placeholder: "optional" }),
      delay: fields.integer("Delay (ms)", { min: 0, required: false, placeholder: "none" }),
      order_key: fields.text("Order key", { placeholder: "optional" }),
      message_id: fields.wide(fields.text("Message id", { placeholder: "optional" })),
      headers: keyValues("Headers"),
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
