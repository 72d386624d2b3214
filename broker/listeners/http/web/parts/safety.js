// What a queue's replicas add up to, in a word or a badge.

import { h } from "../dom.js";
import { plural } from "../format.js";
import { isUp } from "./masthead.js";
import { chip, muted, name, status } from "./widgets.js";

export const typeOf = (queue) => (queue.mirrored ? "mirrored" : queue.type);
export const typeChip = (queue) => chip(typeOf(queue), typeOf(queue));

const offline = (queue) => queue.members.filter((node) => !queue.online.includes(node));
const whole = (queue) => queue.online.filter((node) => queue.synchronised.includes(node));
export const unsynchronised = (queue) =>
  queue.leader ? queue.online.filter((node) => !queue.synchronised.includes(node)) : [];

/** A mirror whose node is down is no member, so only the policy tells that one is `missing`. */
export function countMissing(queues, nodes) {
  for (const queue of queues) {
    const { "ha-mode": mode, "ha-params": params } = queue.effective_policy_definition;
    const allowed = mode === "nodes" ? new Set(params).size : nodes.length;
    const wanted = mode === "exactly" ? Math.min(params, allowed) : allowed;
    queue.missing = queue.mirrored && queue.leader ? Math.max(0, wanted - queue.members.length) : 0;
  }
}

const isDegraded = (queue) => whole(queue).length < queue.members.length + queue.missing;

export function stateOf(queue) {
  if (queue.state === "minority") return status("bad", "no leader");
  if (queue.state !== "running") return status("bad", queue.state);
  return isDegraded(queue) ? status("warn", "degraded") : status("good", "running");
}

/** The leader, then `+2` for two more whole replicas online, and badges for those that are not. */
export function placement(queue) {
  const replicas = whole(queue).filter((node) => node !== queue.leader);
  const [away, behind] = [offline(queue), unsynchronised(queue)];
  const badge = (nodes, text, tone, meaning) =>
    nodes.length > 0 && chip(text, tone, `${meaning}: ${nodes.join(", ")}`);
  return h(
    "span.placement",
    queue.leader ? name(queue.leader) : muted("none"),
    badge(replicas, `+${replicas.length}`, "good", "Synchronised"),
    badge(behind, `${behind.length} unsynced`, "warn", "Unsynchronised"),
    badge(away, `${away.length} offline`, "bad", "Offline"),
    queue.missing > 0 &&
      chip(`${queue.missing} missing`, "warn", "Fewer mirrors than its policy asks for"),
  );
}

/** Returns [tone, sentence]: how many more nodes the queue can lose and still serve. */
export function verdict(queue, nodes) {
  if (queue.state !== "running") return ["bad", "Not serving"];
  if (queue.members.length === 1) {
    return [queue.missing ? "warn" : "idle", "One replica: it stops if its node does"];
  }
  const majority = (size) => Math.floor(size / 2) + 1;
  const needed = queue.type === "quorum" ? majority(queue.members.length) : 1;
  // Promoting a mirror takes a majority of the voting nodes, wherever the replicas are.
  const voters = nodes.filter((node) => node.votes);
  const spareNodes = voters.filter(isUp).length - majority(voters.length);
  const spare = Math.min(whole(queue).length - needed, spareNodes);
  if (spare < 1) return ["warn", "At risk: no node to spare"];
  if (queue.can_lose_a_zone === false) return ["warn", "At risk: losing one zone could stop it"];
  const tone = isDegraded(queue) ? "warn" : "good";
  const zone = queue.can_lose_a_zone ? ", or one zone" : "";
  return [tone, `Safe: can lose ${plural(spare, "node")}${zone}`];
}
