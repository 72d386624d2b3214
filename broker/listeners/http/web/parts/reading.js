// Getting a queue's messages or peeking at them, and the card that shows them.

import { ask, get, path, post } from "../api.js";
import { h, update } from "../dom.js";
import { clock, count, plural } from "../format.js";
import { describeRoute } from "./dead-letters.js";
import * as fields from "./fields.js";
import { openForm } from "./forms.js";
import { message } from "./message.js";
import { button, card, empty } from "./widgets.js";

const SHOWN_BYTES_MAX = 50_000;
const [PUT_BACK, REMOVE, REJECT] = ["ack_requeue_true", "ack_requeue_false", "reject_requeue_false"];
const ACK_MODES = [
  [PUT_BACK, "Put them back", "They are marked as redelivered."],
  [REMOVE, "Remove them", "They are gone for good."],
  [REJECT, "Reject them"],
];
const FATES = {
  [PUT_BACK]: "put back",
  [REMOVE]: "removed for good",
  dead_lettered: "dead-lettered",
  waiting: "kept as dead letters that have no route",
  dropped: "dropped for good, with no queue to go to",
  unknown: "not confirmed by the queue, which may or may not still have them",
};

function whatBecameOf(messages, ackmode) {
  const fates = [...Map.groupBy(messages, (each) => each.outcome ?? ackmode)];
  const said = fates.map(([fate, some]) => `${count(some.length)} ${FATES[fate]}`);
  return `Got ${plural(messages.length, "message")}: ${said.join(", ")}.`;
}

// Whatever changes the messages that wait also changes one of these.
const fingerprint = (queue) =>
  JSON.stringify([
    [queue.state, queue.term, queue.messages, queue.messages_ready, queue.messages_delayed],
    [queue.message_bytes, queue.message_stats.publish, queue.message_stats.deliver_get],
  ]);

/** What a get took is a record of that moment. A peek follows the queue, given `follow(queue)`. */
export function messageReader(visit, vhost, queueName) {
  const url = path`queues/${vhost}/${queueName}`;
  const element = h("div");
  let peeked; // { query, seen, isBusy }, while a peek is on show.

  function hide() {
    peeked = undefined;
    update(element);
  }

  function show(caption, messages, truncate) {
    const items = messages.map((each) => message(vhost, each, truncate));
    const list = items.length > 0 ? h("ol.messages", items) : empty("No messages.");
    update(element, card("Messages", [h("p.muted", caption), list], button("Hide", hide)));
  }

  const peek = (query) => ask(`${url}/peek`, { ...query, truncate: SHOWN_BYTES_MAX });
  const showPeeked = ({ position }, messages) =>
    show(`Waiting now, from position ${count(position)}.`, messages, SHOWN_BYTES_MAX);

  async function follow(queue) {
    const own = peeked;
    if (!own || own.isBusy || own.seen === fingerprint(queue)) return;
    own.isBusy = true;
    try {
      if (queue.state !== "running") throw new Error("it is not serving");
      const messages = await peek(own.query);
      own.seen = fingerprint(queue);
      if (own === peeked) showPeeked(own.query, messages);
    } catch (error) {
      own.seen = undefined;
      if (own === peeked) show(`The queue cannot be read now: ${error.message}`, []);
    }
    own.isBusy = false;
  }

  function openPeek() {
    openForm(visit, {
      title: "Peek",
      about: "Reads the messages that no consumer holds, and leaves them as they are.",
      fields: {
        count: fields.integer("How many", { value: 10, min: 1, max: 100 }),
        position: fields.integer("From position", { value: 0, min: 0 }),
      },
      async submit(query) {
        const messages = await peek(query);
        peeked = { query };
        showPeeked(query, messages);
        element.scrollIntoView({ block: "nearest" });
        return `Peeked at ${plural(messages.length, "message")}.`;
      },
    });
  }

  async function openGet() {
    const route = await get(`${url}/dead-letter-route`);
    const ackmode = fields.select("Afterwards", ACK_MODES);
    const tone = route.target === "queues" ? "" : "caution";
    openForm(visit, {
      title: "Get messages",
      verb: "Get",
      about: "This is a real delivery. To look without one, use Peek.",
      fields: {
        count: fields.integer("How many", { value: 1, min: 1, max: 100 }),
        ackmode,
        route: fields.remark(
          () => ackmode.read() === REJECT && h(`p.${tone}`, describeRoute(vhost, route)),
        ),
      },
      async submit(values) {
        // A message that is removed is shown whole, since this is the last that anyone sees of it.
        const truncate = values.ackmode === PUT_BACK ? SHOWN_BYTES_MAX : undefined;
        const messages = await post(`${url}/get`, { ...values, encoding: "auto", truncate });
        if (!messages.length) return "The queue has no message ready.";
        const said = whatBecameOf(messages, values.ackmode);
        peeked = undefined;
        show(`At ${clock(Date.now())}. ${said}`, messages, truncate);
        element.scrollIntoView({ block: "nearest" });
        return said;
      },
    });
  }

  return { element, follow, openPeek, openGet };
}
