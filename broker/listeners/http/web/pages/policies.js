import { ask, create, get, patch, path, remove, requireFree } from "../api.js";
import { h } from "../dom.js";
import * as fields from "../parts/fields.js";
import { confirm, openForm, requestButton, saveChanges, vhostField } from "../parts/forms.js";
import { listPage } from "../parts/list.js";
import { definitionFields } from "../parts/options.js";
import { policyPreview } from "../parts/policy-preview.js";
import { actionsColumn, figure } from "../parts/table.js";
import { inVhost, name, pairs } from "../parts/widgets.js";
import { href } from "../routes.js";

const QUEUE_TARGETS = ["queues", "classic_queues", "quorum_queues"];

const ORDINARY = {
  kind: "policies",
  title: "Policies",
  noun: "policy",
  targets: [...QUEUE_TARGETS, "exchanges", "all"],
  about: "Of the policies that match a name, only the one with the highest priority applies.",
};
const OPERATOR = {
  kind: "operator-policies",
  title: "Operator policies",
  noun: "operator policy",
  targets: QUEUE_TARGETS,
  about: "An administrator's limits, which a queue's arguments and policy cannot raise.",
  operator: true,
};

export const policiesPage = (visit) => pageOf(visit, ORDINARY, OPERATOR);
export const operatorPoliciesPage = (visit) => pageOf(visit, OPERATOR, ORDINARY);

const urlOf = ({ kind }, policy) => `${kind}/${path`${policy.vhost}/${policy.name}`}`;

async function ruleFields({ targets, operator }, vhostOf, policy = {}) {
  const nodes = (await get("nodes")).map((node) => node.name);
  const target = policy["apply-to"] ?? targets[0];
  return {
    pattern: fields.wide(
      fields.objectName("Pattern", {
        value: policy.pattern,
        required: policy.pattern !== "",
        hint: "A regular expression for names, such as ^orders\\. For every name, write .*",
      }),
    ),
    // An imported policy may have a pair of targets, which an edit must not lose.
    "apply-to": fields.select("Apply to", [...new Set([...targets, target])], { value: target }),
    priority: fields.integer("Priority", { value: policy.priority ?? 0 }),
    definition: definitionFields(vhostOf, policy.definition ?? {}, { nodes, operator }),
  };
}

async function openAdd(visit, sort) {
  const vhost = vhostField(visit);
  openForm(visit, {
    title: `Add ${sort.noun}`,
    fields: { name: fields.objectName("Name"), vhost, ...(await ruleFields(sort, vhost.read)) },
    async review({ name, vhost, ...rule }) {
      const url = urlOf(sort, { name, vhost });
      await requireFree(url);
      return policyPreview(await ask(`${url}/preview`, rule));
    },
    submit: ({ name, vhost, ...rule }) =>
      create(urlOf(sort, { name, vhost }), rule).then(() => "Policy added."),
  });
}

function changesTo({ definition: before, ...initial }, { definition: now, ...rule }) {
  const definition = fields.changesBetween(before, now);
  const changes = fields.changesBetween(initial, rule);
  return Object.keys(definition).length ? { ...changes, definition } : changes;
}

async function openEdit(visit, sort, policy) {
  const url = urlOf(sort, policy);
  openForm(visit, {
    title: `Edit ${sort.noun}`,
    verb: "Save",
    about: [name(policy.name), " ", inVhost(policy.vhost)],
    fields: await ruleFields(sort, () => policy.vhost, await get(url)),
    async review(rule, initial) {
      await get(url); // One that has been deleted must not be previewed as a new one.
      return policyPreview(await ask(`${url}/preview`, changesTo(initial, rule)));
    },
    submit: (rule, initial) =>
      saveChanges(changesTo(initial, rule), (changes) => patch(url, changes), "Policy saved."),
  });
}

async function openDelete(visit, sort, policy) {
  const url = urlOf(sort, policy);
  const preview = await ask(`${url}/preview?delete=true`);
  confirm(visit, {
    title: `Delete ${sort.noun}`,
    subject: policy.name,
    vhost: policy.vhost,
    consequence: [
      "What it matches loses these settings at once, mirrors included.",
      policyPreview(preview, { isDeletion: true }),
    ],
    act: () => remove(url),
    done: "Policy deleted.",
  });
}

function pageOf(visit, sort, other) {
  const mayChange = !sort.operator || visit.login.tags.includes("administrator");
  const actions = actionsColumn((row) => [
    requestButton("Edit", () => openEdit(visit, sort, row)),
    requestButton("Delete", () => openDelete(visit, sort, row), "danger"),
  ]);
  return listPage(visit, {
    title: sort.title,
    details: [h("span", sort.about), h("a", { href: href(other.kind) }, other.title)],
    kind: sort.kind,
    columns: [
      { title: "Name", sort: "name", cell: (row) => name(row.name) },
      { title: "Pattern", cell: (row) => h("code", name(row.pattern)) },
      { title: "Applies to", cell: (row) => row["apply-to"].replace("_", " ") },
      { title: "Definition", cell: (row) => pairs(row.definition) },
      figure("Priority", (row) => row.priority, "priority"),
      ...(mayChange ? [actions] : []),
    ],
    inVhosts: true,
    action: mayChange && requestButton(`Add ${sort.noun}`, () => openAdd(visit, sort), "primary"),
  });
}
