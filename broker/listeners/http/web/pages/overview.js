import { get } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, duration, plural } from "../format.js";
import { trafficCharts } from "../parts/chart.js";
import { isUp } from "../parts/masthead.js";
import { countMissing, placement, stateOf, typeChip } from "../parts/safety.js";
import { figure, table } from "../parts/table.js";
import {
  card,
  chip,
  heading,
  muted,
  name,
  queueLink,
  status,
  tiles,
  zoneChip,
} from "../parts/widgets.js";
import { href } from "../routes.js";

const TROUBLED_SHOWN = 5;
const TROUBLED_COLUMNS = [
  { title: "Queue", cell: (queue) => queueLink(queue.vhost, queue.name) },
  { title: "Type", cell: typeChip },
  { title: "State", cell: stateOf },
  { title: "Leader", cell: placement },
  { title: "Why", cell: (queue) => h("bdi.reason", queue.reason ?? muted()) },
];

const troubledIn = ({ queue_health: health }) => health.down + health.degraded;

const charts = trafficCharts(); // Kept between visits, so that the history is too.

export function overviewPage(visit) {
  const [top, bottom] = [h("div.stack"), h("div.stack")];
  async function load() {
    const [overview, nodes] = await Promise.all([get("overview"), get("nodes")]);
    const query = { unhealthy: true, page: 1, page_size: TROUBLED_SHOWN, sort: "state" };
    return [overview, nodes, troubledIn(overview) ? (await get("queues", query)).items : []];
  }
  visit.watch(load, ([overview, nodes, troubled]) => {
    countMissing(troubled, nodes);
    const { object_totals: objects, queue_totals: totals } = overview;
    const details = [
      status(...summary(overview, nodes)),
      h("span", "Seen from ", name(overview.node)),
      h("span", `Version ${overview.product_version}`),
    ];
    update(
      top,
      heading("Overview", details),
      h(
        "ul.nodes",
        { "aria-label": "Nodes" },
        nodes.map((node) => nodeCard(node, overview)),
      ),
      nodes.some((node) => node.zone) && zonesCard(nodes, overview.can_lose_a_zone),
    );
    // Without the monitoring tag there are no rates, which is not the same as no traffic.
    charts.add("publish" in overview.message_stats && overview, totals);
    update(
      bottom,
      troubled.length > 0 &&
        card(
          "Queues that need attention",
          table(TROUBLED_COLUMNS, troubled, {}),
          h(
            "a",
            { href: `${href("queues")}?unhealthy=true` },
            `See all ${count(troubledIn(overview))}`,
          ),
        ),
      tiles(
        [
          overview.queue_health.down ? "Messages in reach" : "Messages",
          count(totals.messages),
        ],
        ["Dead letters waiting", count(totals.messages_dead_lettering)],
        ["Queues", count(objects.queues)],
        ["Consumers", count(objects.consumers)],
        ["Connections", count(objects.connections)],
        ["Exchanges", count(objects.exchanges)],
      ),
    );
  });
  return [top, bottom, charts.element];
}

/** The worst thing that is true, as [tone, sentence]. */
function summary(overview, nodes) {
  const [troubled, stopped] = [troubledIn(overview), overview.queue_health.down];
  const down = nodes.filter((node) => !isUp(node)).length;
  if (overview.reason) return ["bad", `Not serving: ${overview.reason}`];
  if (overview.alarms.length) return ["bad", "An alarm is holding all publishers"];
  if (stopped) return ["bad", `${plural(stopped, "queue is", "queues are")} not serving`];
  if (down) return ["warn", `${plural(down, "node is", "nodes are")} not serving`];
  if (troubled) return ["warn", `${plural(troubled, "queue needs", "queues need")} attention`];
  return ["good", "Every node and queue is healthy"];
}

function zonesCard(nodes, canLoseOne) {
  const sum = (members, valueOf) => members.reduce((total, node) => total + valueOf(node), 0);
  const up = ([, members]) => {
    const number = members.filter(isUp).length;
    const tone = number === members.length ? "good" : number ? "warn" : "bad";
    return status(tone, `${number} of ${members.length} up`);
  };
  const columns = [
    { title: "Zone", cell: ([zone]) => (zone ? name(zone) : muted("none named")) },
    { title: "Nodes", cell: ([, members]) => name(members.map((node) => node.name).join(", ")) },
    { title: "State", cell: up },
    figure("Votes", ([, members]) => sum(members, (node) => node.votes)),
    figure("Queues led", ([, members]) => sum(members, (node) => node.leaders)),
  ];
  const zones = [...Map.groupBy(nodes, (node) => node.zone)];
  const verdict = canLoseOne
    ? status("good", "The cluster can lose any one zone")
    : status("warn", "Losing one zone could stop the cluster");
  return card("Zones", table(columns, zones, { key: ([zone]) => zone }), verdict);
}

function nodeState(node, overview) {
  if (!node.running) return ["bad", "down"];
  if (node.alarms.length) return ["bad", `${node.alarms.join(" and ")} alarm`];
  const isCutOff = node.name === overview.node && node.in_service && !overview.ready;
  if (isCutOff) return ["bad", "not serving"];
  if (node.leaving) return ["warn", "leaving"];
  return node.in_service ? ["good", "running"] : ["warn", "out of service"];
}

function nodeCard(node, overview) {
  const [tone, state] = nodeState(node, overview);
  const fact = (label, value, alarm) => [h("dt", label), h(`dd.${alarm ? "bad" : ""}`, value)];
  const memory = [bytes(node.mem_used), muted(` of ${bytes(node.mem_limit)}`)];
  return h(
    `li.card.node.${tone}`,
    { "data-key": node.name },
    h(
      "header",
      h("h2", name(node.name), " ", chip(node.type === "ram" ? "RAM" : "disc"), zoneChip(node)),
      status(tone, state),
    ),
    h(
      "dl.facts",
      fact("Address", name(node.address)),
      node.running && fact("Leads", plural(node.leaders, "queue")),
      "uptime" in node && [
        fact("Memory", memory, node.mem_alarm),
        fact("Disk free", bytes(node.disk_free), node.disk_free_alarm),
        fact("Up for", duration(node.uptime)),
      ],
    ),
    !node.running && h("p.empty", "Out of reach"),
  );
}
