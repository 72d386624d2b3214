// Picking out messages by their id or headers, and discarding those.

import { ask, path, post } from "../api.js";
import { h } from "../dom.js";
import { plural } from "../format.js";
import * as fields from "./fields.js";
import { openForm } from "./forms.js";
import { keyValues } from "./key-values.js";
import { subjectLine } from "./widgets.js";

const COUNTED_MAX = 1000;

/** Reads as the API's filter, which is empty if it would match every message. */
export const filterFields = (messageId) =>
  fields.group(
    {
      id: fields.wide(fields.text("With message id", { value: messageId, placeholder: "any" })),
      headers: keyValues("With headers", { asText: true }),
    },
    ({ id, headers }) => ({
      ...(id && { message_id: id }),
      ...(Object.keys(headers).length > 0 && { headers }),
    }),
  );

export function openDiscard(visit, { vhost, queue }, messageId) {
  const url = path`queues/${vhost}/${queue}`;
  openForm(visit, {
    title: "Discard messages",
    verb: "Discard",
    danger: true,
    about: [
      subjectLine(queue, vhost),
      "Every message that matches goes for good, and is not dead-lettered.",
    ],
    fields: { filter: filterFields(messageId) },
    async review({ filter }) {
      if (!Object.keys(filter).length) throw new Error("Give a message id or a header.");
      const found = await ask(`${url}/peek`, { ...filter, count: COUNTED_MAX, truncate: 0 });
      // A peek stops at a count or at a size, so only asking for the next tells if there are more.
      const rest = { ...filter, position: found.at(-1)?.position + 1, truncate: 0 };
      const hasMore = found.length > 0 && (await ask(`${url}/peek`, rest)).length > 0;
      const matching = plural(found.length, "waiting message matches", "waiting messages match");
      return h(
        "p.caution",
        `${hasMore ? "More than " : ""}${matching}. Matching ones that consumers hold go too.`,
      );
    },
    async submit({ filter }) {
      const { discarded } = await post(`${url}/discard`, filter);
      return `Discarded ${plural(discarded, "message")}.`;
    },
  });
}
