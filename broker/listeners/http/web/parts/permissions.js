// A user's permissions and topic permissions: showing, granting, changing and removing them.

import { find, get, patch, path, put, remove } from "../api.js";
import { h } from "../dom.js";
import * as fields from "./fields.js";
import { openForm, requestButton, saveChanges, vhostField } from "./forms.js";
import { nameField } from "./names.js";
import { name, pairs, subjectLine } from "./widgets.js";

const NAMES = {
  title: "Set permissions",
  kind: "permissions",
  patterns: { configure: "Configure", write: "Write", read: "Read" },
  about: "Regular expressions for the names that may be used. An empty one matches none.",
  absent: "The user has no access to this vhost yet. This grants it.",
  removal: "Remove all access to this vhost instead",
  urlOf: ({ vhost, user }) => path`permissions/${vhost}/${user}`,
};
const TOPICS = {
  title: "Set topic permissions",
  kind: "topic-permissions",
  patterns: { write: "Write", read: "Read" },
  about: "Regular expressions for the routing keys to publish (write) and to bind (read) with.",
  absent: "The user may use any key on this exchange now. This narrows that.",
  removal: "Remove this restriction instead, which allows every key",
  urlOf: ({ vhost, user, exchange }) => path`topic-permissions/${vhost}/${user}/${exchange}`,
};

/** The patterns always start as those that the user has in the place that is chosen. */
async function open(visit, sort, { user, vhost: firstVhost, exchange: firstExchange }) {
  const grants = await get(`${path`users/${user}`}/${sort.kind}`);
  const vhost = vhostField(visit, firstVhost);
  const exchange =
    sort === TOPICS &&
    nameField("Topic exchange", "exchanges", vhost.read, { value: firstExchange ?? "amq.topic" });
  const isChosen = (grant) =>
    grant.vhost === vhost.read() && (!exchange || grant.exchange === exchange.read());
  const current = () => grants.find(isChosen);
  const input = ([key, label]) => [key, fields.wide(fields.text(label))];
  const inputs = Object.entries(sort.patterns).map(input);
  const patterns = fields.group(Object.fromEntries(inputs));
  const revoke = fields.when(current, fields.checkbox(sort.removal));
  let [shownFor, shown] = [null, {}];
  function follow() {
    if (shownFor === current()) return;
    shownFor = current();
    for (const [key, field] of inputs) field.control.value = shownFor?.[key] ?? ".*";
    shown = patterns.read();
  }
  openForm(visit, {
    title: sort.title,
    about: [subjectLine(user), sort.about],
    fields: {
      vhost: exchange ? vhost : fields.wide(vhost),
      exchange,
      state: fields.remark(() => (current() ? "Starts from what the user has now." : sort.absent)),
      patterns: fields.when(() => !revoke.read(), { ...patterns, sync: follow }),
      revoke,
    },
    async submit({ vhost, exchange, patterns, revoke }) {
      const url = sort.urlOf({ vhost, user, exchange });
      if (revoke) return remove(url).then(() => "Removed.");
      if (!current()) {
        if (await find(url)) throw new Error("These were set meanwhile. Open the form again.");
        await put(`${sort.kind}/${path`${vhost}/${user}`}`, { exchange, ...patterns });
        return "Permissions set.";
      }
      const changes = fields.changesBetween(shown, patterns);
      return saveChanges(changes, () => patch(url, changes), "Permissions set.");
    },
  });
}

export const grantButtons = (visit, user) => [
  requestButton("Grant", () => open(visit, NAMES, { user })),
  requestButton("Topics", () => open(visit, TOPICS, { user })),
];

/** One permission or topic permission, which opens its form when pressed. */
export function grantLine(visit, grant) {
  const sort = "exchange" in grant ? TOPICS : NAMES;
  const topics = sort === TOPICS && [", topics of ", name(grant.exchange)];
  const place = ["vhost ", name(grant.vhost), topics];
  const patterns = Object.keys(sort.patterns).map((key) => [key, grant[key]]);
  return h(
    "div.details",
    { "data-key": JSON.stringify([grant.vhost, grant.exchange]) },
    requestButton(h("span", place), () => open(visit, sort, grant), "link"),
    pairs(Object.fromEntries(patterns)),
  );
}
