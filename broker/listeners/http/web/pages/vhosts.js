import { create, path, remove } from "../api.js";
import { h } from "../dom.js";
import * as fields from "../parts/fields.js";
import { confirm, openForm } from "../parts/forms.js";
import { listPage } from "../parts/list.js";
import { actionsColumn } from "../parts/table.js";
import { button, chip, name } from "../parts/widgets.js";
import { href } from "../routes.js";

export function vhostsPage(visit) {
  const add = () =>
    openForm(visit, {
      title: "Add vhost",
      fields: {
        name: fields.text("Name", { required: true }),
        default_queue_type: fields.select("Default queue type", ["classic", "quorum"]),
      },
      submit: ({ name, ...vhost }) =>
        create(path`vhosts/${name}`, vhost).then(() => "Vhost added."),
    });
  const destroy = (vhost) =>
    confirm(visit, {
      title: "Delete vhost",
      subject: vhost.name,
      consequence: "Every queue, message, exchange and policy in it goes for good.",
      act: () => remove(path`vhosts/${vhost.name}`),
      done: "Vhost deleted.",
    });
  const queuesOf = (vhost) => `${href("queues")}?${new URLSearchParams({ vhost: vhost.name })}`;
  const columns = [
    {
      title: "Name",
      sort: "name",
      cell: (vhost) => h("a", { href: queuesOf(vhost) }, name(vhost.name)),
    },
    { title: "Default queue type", cell: ({ default_queue_type: type }) => chip(type, type) },
    actionsColumn((vhost) => button("Delete", () => destroy(vhost), "danger")),
  ];
  const action = button("Add vhost", add, "primary");
  return listPage(visit, { title: "Vhosts", kind: "vhosts", columns, action });
}
