// The picture of a queue's replicas across the nodes, and the changes seen while it was open.

import { h, svg, update } from "../dom.js";
import { clock, count, plural, rateOf } from "../format.js";
import { isUp } from "./masthead.js";
import { verdict } from "./safety.js";
import { card, name, status, zoneChip } from "./widgets.js";

const NODES_MAX = 6; // In a larger cluster, nodes that hold no replica are left out.
const CHANGES_MAX = 4;
const COLUMN = 100;
const HEIGHT = 40;

/** Returns { kind, role, tone, state, detail } for what one node holds of the queue. */
function standing(queue, node) {
  if (!queue.members.includes(node.name)) {
    return {
      kind: "absent",
      role: "No replica",
      tone: "idle",
      state: isUp(node) ? "node up" : "node down",
    };
  }
  const role = queue.type === "quorum" ? "Follower" : "Mirror";
  if (!queue.online.includes(node.name)) {
    const state = node.running ? "out of service" : "offline";
    return { kind: "offline", role: "Replica", tone: "bad", state };
  }
  if (node.name === queue.leader && queue.state !== "running") {
    return { kind: "offline", role: "Leader", tone: "bad", state: "not serving" };
  }
  if (node.name === queue.leader) {
    return {
      kind: "leader",
      role: "Leader",
      tone: "good",
      state: "serving",
      detail: `term ${queue.term}`,
    };
  }
  if (!queue.leader) return { kind: "behind", role: "Replica", tone: "warn", state: "waiting" };
  const lag = queue.replicas?.find((replica) => replica.node === node.name)?.lag;
  const detail = `lag ${count(lag)}`;
  if (queue.synchronised.includes(node.name)) {
    return { kind: "synchronised", role, tone: "good", state: "synchronised", detail };
  }
  if (Object.hasOwn(queue.syncing, node.name)) {
    const left = `${plural(queue.syncing[node.name], "message")} to go`;
    return { kind: "behind", role, tone: "warn", state: "syncing", detail: left };
  }
  return { kind: "behind", role, tone: "warn", state: "unsynchronised", detail };
}

function box({ node, kind, role, tone, state, detail }) {
  return h(
    "li",
    { "data-key": node.name },
    h(
      `div.replica.${kind}`,
      h(
        "div.line",
        h("span.role", role),
        h("span.detail", node.type === "ram" ? "RAM node" : node.type && "disc node"),
      ),
      h("strong", name(node.name), " ", zoneChip(node)),
      h("div.line", status(tone, state), h("span.detail", detail)),
    ),
  );
}

/** A wire from the top of the leader's box to the top of each other replica's. */
function wires(places, flowing) {
  const middle = (index) => (index + 0.5) * COLUMN;
  const from = places.findIndex(({ kind }) => kind === "leader");
  const wire = ({ kind }, to) => {
    if (from < 0 || to === from || kind === "absent") return null;
    const start = middle(from) + Math.sign(to - from) * 6;
    const peak = Math.abs(to - from) > 1 ? -HEIGHT / 4 : HEIGHT / 5;
    const d = `M${start} ${HEIGHT}C${start} ${peak} ${middle(to)} ${peak} ${middle(to)} ${HEIGHT}`;
    return svg(`path.${kind}`, { d });
  };
  const viewBox = `0 0 ${places.length * COLUMN} ${HEIGHT}`;
  const attributes = { viewBox, preserveAspectRatio: "none", "aria-hidden": "true" };
  return svg(`svg.wires.${flowing ? "flowing" : ""}`, attributes, places.map(wire));
}

function changesBetween(before, now) {
  const gained = (field) => now[field].filter((node) => !before[field].includes(node));
  const lost = (field) => before[field].filter((node) => !now[field].includes(node));
  const said = (nodes, what) => nodes.map((node) => [name(node), ` ${what}`]);
  const elected = now.leader && (now.leader !== before.leader || now.term !== before.term);
  const stayed = (node) => now.members.includes(node) && before.members.includes(node);
  return [
    ...said(lost("members"), "no longer holds a replica"),
    ...said(gained("members"), "took a replica"),
    ...said(lost("online").filter(stayed), "went offline"),
    ...said(gained("online").filter(stayed), "came back"),
    ...(before.leader && !now.leader ? ["The queue lost its leader"] : []),
    ...said(elected ? [now.leader] : [], `became the leader, in term ${now.term}`),
    ...said(before.leader && !elected ? gained("synchronised") : [], "is synchronised"),
  ];
}

export function replicaPicture() {
  const [summary, picture] = [h("span"), h("div")];
  const changes = h("ol.changes", { role: "log", "aria-label": "Changes" });
  let before;

  function draw(queue, nodes) {
    const byName = new Map(queue.members.map((member) => [member, { name: member }]));
    for (const node of nodes) {
      if (nodes.length <= NODES_MAX || byName.has(node.name)) byName.set(node.name, node);
    }
    // Always in order of name, so that in a failover the role moves and the boxes stay put.
    const places = [...byName.keys()]
      .sort()
      .map((key) => ({ node: byName.get(key), ...standing(queue, byName.get(key)) }));
    update(summary, status(...verdict(queue, nodes)));
    update(
      picture,
      queue.reason && h("p.problem", queue.reason),
      h(
        "div.scroll",
        h("div.replicas", wires(places, rateOf(queue, "publish")), h("ul", places.map(box))),
      ),
    );
    for (const change of before ? changesBetween(before, queue) : []) {
      changes.append(h("li", h("time", clock(Date.now())), h("span", change)));
      if (changes.children.length > CHANGES_MAX) changes.firstChild.remove();
    }
    before = queue;
  }

  return { element: card("Replicas", [picture, changes], summary), draw };
}
