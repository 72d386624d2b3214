import { create, get, patch, path, remove } from "../api.js";
import { h } from "../dom.js";
import { plural } from "../format.js";
import * as fields from "../parts/fields.js";
import { confirm, openForm, requestButton, saveChanges } from "../parts/forms.js";
import { addLimits, LIMITS_COLUMN, limitsButton } from "../parts/limits.js";
import { listPage } from "../parts/list.js";
import { actionsColumn, figure } from "../parts/table.js";
import { button, chip, chips, name } from "../parts/widgets.js";
import { href } from "../routes.js";
import { TYPES } from "./queues.js";

const urlOf = (vhost) => path`vhosts/${vhost}`;

function vhostFields({ default_queue_type: value = "classic", description, tags = [] } = {}) {
  const tagged = fields.text("Tags", { value: tags.join(", "), hint: "Separated by commas." });
  const readTags = () => tagged.read().split(",").map((tag) => tag.trim());
  return {
    description: fields.wide(fields.text("Description", { value: description })),
    default_queue_type: fields.select("Default queue type", TYPES, { value }),
    tags: { ...tagged, read: () => readTags().filter(Boolean) },
  };
}

function openAdd(visit) {
  openForm(visit, {
    title: "Add vhost",
    about: "You get every permission in it.",
    fields: { name: fields.wide(fields.objectName("Name")), ...vhostFields() },
    submit: ({ name, ...vhost }) => create(urlOf(name), vhost).then(() => "Vhost added."),
  });
}

async function openEdit(visit, vhostName) {
  const url = urlOf(vhostName);
  const vhost = await get(url);
  openForm(visit, {
    title: "Edit vhost",
    verb: "Save",
    about: [name(vhostName), ". The queues that it has keep their types."],
    fields: vhostFields(vhost),
    submit: (now, initial) =>
      saveChanges(fields.changesBetween(initial, now), (it) => patch(url, it), "Vhost saved."),
  });
}

async function openDelete(visit, vhost) {
  const firstPage = { page: 1, page_size: 1, columns: "name" };
  const [{ messages }, { total_count: queues }] = await Promise.all([
    get(urlOf(vhost)),
    get(path`queues/${vhost}`, firstPage),
  ]);
  const contents = `${plural(queues, "queue")} and at least ${plural(messages, "message")}`;
  confirm(visit, {
    title: "Delete vhost",
    subject: vhost,
    consequence: `Its ${contents} go for good, with its exchanges and policies.`,
    act: () => remove(urlOf(vhost)),
    done: "Vhost deleted.",
  });
}

export function vhostsPage(visit) {
  const queuesOf = (vhost) => `${href("queues")}?${new URLSearchParams({ vhost: vhost.name })}`;
  const columns = [
    {
      title: "Name",
      sort: "name",
      cell: (vhost) => [
        h("a", { href: queuesOf(vhost) }, name(vhost.name)),
        vhost.description && h("small", name(vhost.description)),
      ],
    },
    { title: "Tags", cell: (vhost) => chips(vhost.tags) },
    { title: "Default queue type", cell: ({ default_queue_type: type }) => chip(type, type) },
    LIMITS_COLUMN,
    figure("Messages", (vhost) => vhost.messages, "messages"),
    actionsColumn((vhost) => [
      limitsButton(visit, "vhost", vhost.name),
      requestButton("Edit", () => openEdit(visit, vhost.name)),
      requestButton("Delete", () => openDelete(visit, vhost.name), "danger"),
    ]),
  ];
  const action = button("Add vhost", () => openAdd(visit), "primary");
  const extend = (vhosts) => addLimits("vhost", vhosts);
  return listPage(visit, { title: "Vhosts", kind: "vhosts", columns, action, extend });
}
