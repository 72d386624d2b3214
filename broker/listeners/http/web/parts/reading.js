// Getting a queue's messages or peeking at them, and the card that shows them.

import { ask, get, path, post } from "../api.js";
import { h, update } from "../dom.js";
import { clock, count, plural } from "../format.js";
import { describeRoute } from "./dead-letters.js";
import { filterFields, openDiscard } from "./discard.js";
import * as fields from "./fields.js";
import { openForm, requestButton } from "./forms.js";
import { message } from "./message.js";
import { button, card } from "./widgets.js";

const SHOWN_BYTES_MAX = 50_000;
const PUT_BACK = "ack_requeue_true";
const REMOVE = "ack_requeue_false";
const REJECT = "reject_requeue_false";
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

/** What was read is a record of that moment. `follow(queue)` marks a peek that no longer holds. */
export function messageReader(visit, vhost, queueName) {
  const url = path`queues/${vhost}/${queueName}`;
  const element = h("div");
  let peeked; // { query, messages, seen, time }, while a peek is on show.

  function hide() {
    peeked = undefined;
    update(element);
  }

  function show(caption, messages, { isWhole, onDiscard }) {
    const truncate = isWhole ? undefined : SHOWN_BYTES_MAX;
    const items = messages.map((each) => message(vhost, each, { truncate, onDiscard }));
    const list = items.length > 0 && h("ol.messages", items);
    const peekAgain = () => peek(peeked.query).then(visit.refresh);
    const again = peeked && requestButton("Peek again", peekAgain);
    const actions = h("div.actions", again, button("Hide", hide));
    update(element, card("Messages", [caption, list], actions));
  }

  const onDiscard = (id) => openDiscard(visit, { vhost, queue: queueName }, id);

  async function peek(query) {
    const seen = fingerprint(await get(url));
    const messages = await ask(`${url}/peek`, { ...query, truncate: SHOWN_BYTES_MAX });
    const time = clock(Date.now());
    peeked = { query, messages, seen, time };
    const said = `Peeked at ${plural(messages.length, "message")}`;
    show(h("p.muted", `${said}, as of ${time}.`), messages, { onDiscard });
    return `${said}.`;
  }

  function follow(queue) {
    if (!peeked || peeked.seen === fingerprint(queue)) return;
    peeked.seen = fingerprint(queue);
    if (queue.messages === 0) peeked.messages = [];
    const caption = peeked.messages.length
      ? `The queue has changed since ${peeked.time}, so these may no longer be in it.`
      : `The queue has changed since ${peeked.time}, and holds nothing that was seen then.`;
    const stateless = peeked.messages.map((each) => ({ ...each, state: undefined }));
    show(h("p.caution", caption), stateless, { onDiscard });
  }

  function openPeek() {
    openForm(visit, {
      title: "Peek",
      about: "Reads the messages that no consumer holds, and leaves them as they are.",
      fields: {
        count: fields.integer("How many", { value: 10, min: 1, max: 100 }),
        position: fields.integer("From position", { value: 0, min: 0 }),
        filter: filterFields(),
      },
      async submit({ filter, ...span }) {
        const said = await peek({ ...span, ...filter });
        element.scrollIntoView({ block: "nearest" });
        return said;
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
        show(h("p.muted", `${clock(Date.now())}. ${said}`), messages, { isWhole: !truncate });
        element.scrollIntoView({ block: "nearest" });
        return said;
      },
    });
  }

  return { element, follow, openPeek, openGet };
}
