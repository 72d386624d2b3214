// One message, as it is shown after a get or a peek.

import { h } from "../dom.js";
import { bytes, count, moment } from "../format.js";
import { queueLinks } from "./dead-letters.js";
import { button, chip, exchangeLink, name, pairs, queueLink } from "./widgets.js";

const STATES = { ready: ["ready", "good"], behind: ["behind its key"], delayed: ["delayed"] };
const OUTCOMES = {
  dead_lettered: ["dead-lettered"],
  waiting: ["waits for a route", "warn"],
  dropped: ["dropped", "bad"],
  unknown: ["outcome not known", "warn"],
};
const CAUSES = {
  rejected: "Rejected",
  expired: "Expired",
  maxlen: "Over the length limit",
  delivery_limit: "Over the delivery limit",
};

// A publisher may put anything under `x-death`. What is not a history stays a plain header.
const isDeath = (death) =>
  ["queue", "reason", "exchange"].every((key) => typeof death?.[key] === "string") &&
  ["count", "time"].every((key) => typeof death[key] === "number") &&
  Array.isArray(death["routing-keys"]) &&
  death["routing-keys"].every((key) => typeof key === "string");

function deathLine(vhost, death) {
  const cause = Object.hasOwn(CAUSES, death.reason) ? CAUSES[death.reason] : name(death.reason);
  return h(
    "li",
    [h("strong", cause), " in ", queueLink(vhost, death.queue)],
    death.count > 1 ? ` ${count(death.count)} times, first at ` : " at ",
    [moment(death.time * 1000), ". It came from ", exchangeLink(vhost, death.exchange)],
    [" with the key ", name(death["routing-keys"].join(", ")), "."],
  );
}

/** With `onDiscard`, a message that has an id gets a button for that. */
export function message(vhost, got, { truncate, onDiscard }) {
  const { headers = {}, ...properties } = got.properties;
  const id = properties.message_id;
  const deaths = headers["x-death"];
  const hasHistory = Array.isArray(deaths) && deaths.length > 0 && deaths.every(isDeath);
  const { history = [], own = [] } = Object.groupBy(Object.entries(headers), ([key]) =>
    hasHistory && /^x-(death$|(first|last)-death-)/.test(key) ? "history" : "own",
  );
  const labelled = (label, entries) =>
    entries.length > 0 && h("div.details", label, pairs(Object.fromEntries(entries)));
  return h(
    "li",
    h(
      "div.details",
      got.state && [h("strong", `#${count(got.position)}`), chip(...STATES[got.state])],
      got.outcome && chip(...OUTCOMES[got.outcome]),
      got.dead_lettered_to && h("span", "to ", queueLinks(vhost, got.dead_lettered_to)),
      h("span", "Exchange ", exchangeLink(vhost, got.exchange)),
      h("span", "Routing key ", name(got.routing_key)),
      h("span", bytes(got.payload_bytes)),
      got.redelivered && chip("redelivered", "warn"),
      got.payload_encoding === "base64" && chip("shown in base64"),
      got.payload_bytes > truncate && chip(`only the first ${bytes(truncate)}`, "warn"),
      got.arrived_ms > 0 && h("span", `Arrived ${moment(got.arrived_ms)}`),
      got.state && got.due_ms && h("span", `Due ${moment(got.due_ms)}`),
      onDiscard && id && button("Discard this", () => onDiscard(id), "link"),
    ),
    labelled("Properties", Object.entries(properties)),
    labelled("Headers", own),
    hasHistory && [
      h(
        "ol.deaths",
        { "aria-label": "Deaths, newest first" },
        deaths.map((death) => deathLine(vhost, death)),
      ),
      h("details", h("summary", "As headers"), pairs(Object.fromEntries(history))),
    ],
    h("pre", { tabindex: 0 }, got.payload),
  );
}
