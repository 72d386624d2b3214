// What a change of policy would do, as the node has worked it out.

import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { figure, table } from "./table.js";
import { muted, name } from "./widgets.js";

const ROUTED = ["queues", "per_message"];
const RISKS = "by age, size or an unused queue, or as dead letters that have no route";

const policyName = (policy) => (policy === null ? muted("none") : name(policy));

function losses(row) {
  if (row.messages === null) return muted("not known");
  const { messages_removed: sure, messages_at_risk: more } = row;
  if (!sure && !more) return muted("0");
  const fate = ROUTED.includes(row.dead_letter_target) ? "dead-lettered" : "dropped";
  const amount = more ? `${sure ? count(sure) : "up"} to ${count(sure + more)}` : count(sure);
  return h("strong.loss", `${amount} ${fate}`);
}

const COLUMNS = [
  { title: "Queue", cell: (row) => name(row.name) },
  {
    title: "Policy",
    cell: ({ policy_before: before, policy_after: after }) =>
      h("span", before !== after && [policyName(before), " → "], policyName(after)),
  },
  figure("Holds", (row) => row.messages),
  { title: "Would lose", number: true, cell: losses },
];

const both = (queues, exchanges) =>
  plural(queues, "queue") + (exchanges ? ` and ${plural(exchanges, "exchange")}` : "");

export function policyPreview(preview, { isDeletion } = {}) {
  const { queues, exchanges, queues_released: released, items } = preview;
  const { messages_removed: sure, messages_at_risk: more, queues_not_counted: unknown } = preview;
  const each = (counts, say) =>
    Object.entries(counts).map(([policy, number]) => say(name(policy), count(number)));
  const unlisted = queues + released - items.length;
  return h(
    "section.preview",
    { "aria-label": "Preview" },
    !isDeletion && h("p", h("strong", `It will apply to ${both(queues, exchanges)}.`)),
    (isDeletion || released + preview.exchanges_released > 0) &&
      h("p", `It will stop applying to ${both(released, preview.exchanges_released)}.`),
    each(preview.displaced, (policy, number) =>
      h("p.caution", "It displaces ", policy, ` on ${number} of them, with all of its settings.`),
    ),
    each(preview.outranked_by, (policy, number) =>
      h("p", `It matches ${number} more, where `, policy, " wins."),
    ),
    sure > 0 && h("p.problem", `${plural(sure, "message")} will be removed at once.`),
    more > 0 &&
      h("p.problem", `Up to ${plural(more, "message")} may go ${RISKS}.`),
    unknown > 0 && h("p.caution", `${plural(unknown, "queue")} could not be counted.`),
    !sure && !more && !unknown && h("p", "No message would go now."),
    items.length > 0 && table(COLUMNS, items, {}),
    unlisted > 0 && muted(`And ${plural(unlisted, "more queue")}.`),
  );
}
