import { create, path, put, remove } from "../api.js";
import { h } from "../dom.js";
import * as fields from "../parts/fields.js";
import { confirm, formButton, openForm, vhostField } from "../parts/forms.js";
import { listPage } from "../parts/list.js";
import { actionsColumn, figure } from "../parts/table.js";
import { button, name, pairs } from "../parts/widgets.js";
import { currentRoute } from "../routes.js";
import { QUEUE_OPTIONS } from "./queues.js";

const TARGETS = ["queues", "classic_queues", "quorum_queues", "exchanges", "all"];
const KEYS = [
  "ha-mode",
  "ha-params",
  "ha-sync-mode",
  "ha-promote-on-failure",
  "ha-promote-on-shutdown",
  ...QUEUE_OPTIONS,
  "queue-leader-locator",
  "alternate-exchange",
];

const urlOf = (policy) => path`policies/${policy.vhost}/${policy.name}`;

// An imported policy may have a pair of targets, which an edit must not lose.
const targetsOf = (policy) => [...new Set([...TARGETS, policy["apply-to"] ?? "all"])];

const ruleFields = (policy = {}) => ({
  pattern: fields.wide(
    fields.text("Pattern", {
      value: policy.pattern,
      hint: "A regular expression for names, such as ^orders\\.",
    }),
  ),
  "apply-to": fields.select("Apply to", targetsOf(policy), { value: policy["apply-to"] }),
  priority: fields.integer("Priority", { value: policy.priority ?? 0 }),
  definition: fields.keyValues("Definition", { suggestions: KEYS, value: policy.definition }),
});

export function policiesPage(visit) {
  const add = async () =>
    openForm(visit, {
      title: "Add policy",
      fields: {
        name: fields.text("Name", { required: true }),
        vhost: await vhostField(currentRoute().query.get("vhost") ?? "/"),
        ...ruleFields(),
      },
      submit: ({ name, vhost, ...rule }) =>
        create(urlOf({ name, vhost }), rule).then(() => "Policy added."),
    });
  const edit = (policy) =>
    openForm(visit, {
      title: "Edit policy",
      verb: "Save",
      about: name(policy.name),
      fields: ruleFields(policy),
      submit: (rule) => put(urlOf(policy), rule).then(() => "Policy saved."),
    });
  const destroy = (policy) =>
    confirm(visit, {
      title: "Delete policy",
      subject: policy.name,
      consequence: "What it matches loses these settings at once, mirrors included.",
      act: () => remove(urlOf(policy)),
      done: "Policy deleted.",
    });
  const columns = [
    { title: "Name", sort: "name", cell: (row) => name(row.name) },
    { title: "Pattern", cell: (row) => h("code", name(row.pattern)) },
    { title: "Applies to", cell: (row) => row["apply-to"].replace("_", " ") },
    { title: "Definition", cell: (row) => pairs(row.definition) },
    figure("Priority", (row) => row.priority, "priority"),
    actionsColumn((row) => [
      button("Edit", () => edit(row)),
      button("Delete", () => destroy(row), "danger"),
    ]),
  ];
  const action = formButton("Add policy", add);
  return listPage(visit, { title: "Policies", kind: "policies", columns, inVhosts: true, action });
}
