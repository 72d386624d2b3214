// The messages that a queue has lost or is holding back, and those that an action would cost it.

import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { deadEnd, describeRoute } from "./dead-letters.js";

const DROPS = {
  drop_maxlen: "over its length limit",
  drop_expired: "expired",
  drop_delivery_limit: "over its delivery limit",
  drop_dead_letter: "as dead letters with nowhere to go",
};
const NOT_COUNTED = "The queue has no leader, so how many messages it holds is not known.";

export function purgeStakes(queue) {
  if (queue.messages === null) return NOT_COUNTED;
  const { messages_dead_lettering: letters, messages_unacknowledged: unacked } = queue;
  const waiting = queue.messages_ready + queue.messages_delayed;
  return [
    h("strong", plural(waiting + letters, "message")),
    " will go for good",
    letters > 0 && `, counting ${plural(letters, "dead letter")} that may be stuck`,
    unacked > 0 ? `. Consumers keep the ${count(unacked)} that they hold.` : ".",
  ];
}

export function deleteStakes(queue) {
  if (queue.messages === null) return `${NOT_COUNTED} All go for good, with its bindings.`;
  const { messages_dead_lettering: letters, messages_unacknowledged: unacked } = queue;
  const among = [
    unacked > 0 && `${count(unacked)} unacked`,
    letters > 0 && `${plural(letters, "dead letter")} that may be stuck`,
  ].filter(Boolean);
  return [
    ["The queue, its bindings and ", h("strong", plural(queue.messages, "message"))],
    ` will go for good${among.length ? `, counting ${among.join(" and ")}` : ""}.`,
  ];
}

/** `route` is where its dead letters go, if that is known. */
export function lossNotices(queue, route) {
  const { messages_lost: lost, messages_dead_lettering: letters, message_stats: stats } = queue;
  const drops = Object.entries(DROPS)
    .filter(([counter]) => stats[counter] > 0)
    .map(([counter, cause]) => `${count(stats[counter])} ${cause}`);
  return [
    lost > 0 &&
      h(
        "p.problem",
        `${plural(lost, "message was", "messages were")} lost: no replica that survived had them.`,
      ),
    route && deadEnd(route) && h("p.caution", describeRoute(queue.vhost, route)),
    letters > 0 &&
      h(
        "p.caution",
        `${plural(letters, "dead letter waits", "dead letters wait")} here for a target that is `,
        "full, down or missing, or has yet to confirm. Peek and Get do not show them.",
      ),
    drops.length > 0 && h("p.muted", `Dropped under this leader: ${drops.join(", ")}.`),
  ];
}
