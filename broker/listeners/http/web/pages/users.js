import { create, get, path, put, remove } from "../api.js";
import { h } from "../dom.js";
import * as fields from "../parts/fields.js";
import { confirm, formButton, openForm, vhostField } from "../parts/forms.js";
import { listPage } from "../parts/list.js";
import { actionsColumn } from "../parts/table.js";
import { button, chip, muted, name, pairs } from "../parts/widgets.js";

const TAGS = ["management", "policymaker", "monitoring", "administrator"];

const urlOf = (user) => path`users/${user}`;
const grantUrl = (vhost, user) => path`permissions/${vhost}/${user}`;

const passwordField = (label, attributes) =>
  fields.text(label, { type: "password", autocomplete: "new-password", ...attributes });

const tagsField = (tags = []) =>
  fields.checkboxes("Tags (this page needs one)", [...new Set([...TAGS, ...tags])], tags);

async function openAdd(visit) {
  const vhosts = (await get("vhosts")).map((vhost) => vhost.name);
  openForm(visit, {
    title: "Add user",
    fields: {
      name: fields.text("Name", { required: true }),
      password: passwordField("Password", { required: true }),
      tags: tagsField(),
      vhost: fields.wide(fields.select("Full permissions in", [["", "No vhost yet"], ...vhosts])),
    },
    async submit({ name, password, tags, vhost }) {
      await create(urlOf(name), { password, tags: tags.join() });
      if (vhost) await put(grantUrl(vhost, name), { configure: ".*", write: ".*", read: ".*" });
      return "User added.";
    },
  });
}

function openEdit(visit, user) {
  openForm(visit, {
    title: "Edit user",
    verb: "Save",
    about: name(user.name),
    fields: {
      password: fields.wide(passwordField("New password", { placeholder: "unchanged" })),
      tags: tagsField(user.tags),
    },
    async submit({ password, tags }) {
      await put(urlOf(user.name), { password: password || undefined, tags: tags.join() });
      return "User saved.";
    },
  });
}

/** Changes a grant that exists, or with `{ user }` alone makes a new one. */
async function openGrant(visit, grant) {
  const pattern = (label, key) => fields.wide(fields.text(label, { value: grant[key] ?? ".*" }));
  openForm(visit, {
    title: "Set permissions",
    about: [
      "Regular expressions for the names that ",
      name(grant.user),
      " may use. An empty one matches none.",
    ],
    fields: {
      vhost: fields.wide(grant.vhost ? fields.select("Vhost", [grant.vhost]) : await vhostField()),
      configure: pattern("Configure", "configure"),
      write: pattern("Write", "write"),
      read: pattern("Read", "read"),
      ...(grant.vhost && {
        revoke: fields.wide(fields.checkbox("Remove all access to this vhost instead")),
      }),
    },
    async submit({ vhost, revoke, ...patterns }) {
      const url = grantUrl(vhost, grant.user);
      await (revoke ? remove(url) : put(url, patterns));
      return revoke ? "Access removed." : "Permissions set.";
    },
  });
}

export function usersPage(visit) {
  const destroy = (user) =>
    confirm(visit, {
      title: "Delete user",
      subject: user.name,
      consequence: "The user's permissions go too, and their connections are closed.",
      act: () => remove(urlOf(user.name)),
      done: "User deleted.",
    });
  const grantLine = (grant) => {
    const { vhost, configure, write, read } = grant;
    const attributes = {
      onclick: () => openGrant(visit, grant),
      title: "Change these permissions",
    };
    return h(
      "div.details",
      { "data-key": vhost },
      h("button.link", attributes, "vhost ", name(vhost)),
      pairs({ configure, write, read }),
    );
  };
  const columns = [
    { title: "Name", sort: "name", cell: (user) => name(user.name) },
    {
      title: "Tags",
      cell: ({ tags }) =>
        tags.length
          ? h(
              "span.placement",
              tags.map((tag) => chip(tag)),
            )
          : muted(),
    },
    { title: "Permissions", cell: ({ grants }) => grants?.map(grantLine) ?? muted("no vhost") },
    actionsColumn((user) => [
      formButton("Grant", () => openGrant(visit, { user: user.name }), ""),
      button("Edit", () => openEdit(visit, user)),
      button("Delete", () => destroy(user), "danger"),
    ]),
  ];
  async function extend(users) {
    const grants = Map.groupBy(await get("permissions"), (grant) => grant.user);
    for (const user of users) user.grants = grants.get(user.name);
  }
  const action = formButton("Add user", () => openAdd(visit));
  return listPage(visit, { title: "Users", kind: "users", columns, action, extend });
}
