import { after, create, get, patch, path, put, remove } from "../api.js";
import * as fields from "../parts/fields.js";
import { confirm, openForm, requestButton, saveChanges } from "../parts/forms.js";
import { addLimits, LIMITS_COLUMN, limitsButton } from "../parts/limits.js";
import { listPage } from "../parts/list.js";
import { grantButtons, grantLine } from "../parts/permissions.js";
import { actionsColumn } from "../parts/table.js";
import { button, chips, muted, name } from "../parts/widgets.js";

const TAGS = ["management", "policymaker", "monitoring", "administrator"];
const EVERYTHING = { configure: ".*", write: ".*", read: ".*" };

const urlOf = (user) => path`users/${user}`;

const passwordField = (label, attributes) =>
  fields.text(label, { type: "password", autocomplete: "new-password", ...attributes });

const tagsField = (tags) => fields.checkboxes("Tags (this page needs one)", TAGS, tags);

function openAdd(visit) {
  const vhosts = [["", "No vhost yet"], ...visit.login.vhosts];
  openForm(visit, {
    title: "Add user",
    fields: {
      name: fields.objectName("Name"),
      password: passwordField("Password", { required: true }),
      tags: tagsField(),
      vhost: fields.wide(fields.select("Full permissions in", vhosts)),
    },
    async submit({ name, password, tags, vhost }) {
      await create(urlOf(name), { password, tags });
      if (vhost) {
        await after("The user was added", put(path`permissions/${vhost}/${name}`, EVERYTHING));
      }
      return "User added.";
    },
  });
}

async function openEdit(visit, userName) {
  const user = await get(urlOf(userName));
  const lacking = (tags, others) => {
    const found = tags.filter((tag) => !others.includes(tag));
    return found.length ? found : undefined;
  };
  openForm(visit, {
    title: "Edit user",
    verb: "Save",
    about: name(user.name),
    fields: {
      password: fields.wide(passwordField("New password", { placeholder: "unchanged" })),
      tags: tagsField(user.tags),
    },
    submit({ password, tags }) {
      const changes = fields.withoutUndefined({
        password: password || undefined,
        add_tags: lacking(tags, user.tags),
        remove_tags: lacking(user.tags, tags),
      });
      return saveChanges(changes, () => patch(urlOf(user.name), changes), "User saved.");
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
  const columns = [
    { title: "Name", sort: "name", cell: (user) => name(user.name) },
    { title: "Tags", cell: (user) => chips(user.tags) },
    {
      title: "Permissions",
      cell: ({ grants }) => grants?.map((grant) => grantLine(visit, grant)) ?? muted("no vhost"),
    },
    LIMITS_COLUMN,
    actionsColumn((user) => [
      grantButtons(visit, user.name),
      limitsButton(visit, "user", user.name),
      requestButton("Edit", () => openEdit(visit, user.name)),
      button("Delete", () => destroy(user), "danger"),
    ]),
  ];
  async function extend(users) {
    const lists = [get("permissions"), get("topic-permissions"), addLimits("user", users)];
    const [names, topics] = await Promise.all(lists);
    const grants = Map.groupBy([...names, ...topics], (grant) => grant.user);
    for (const user of users) user.grants = grants.get(user.name);
  }
  const action = button("Add user", () => openAdd(visit), "primary");
  return listPage(visit, { title: "Users", kind: "users", columns, action, extend });
}
