// Shows the login form or the page that the address names.

import { get, post } from "./api.js";
import { h, update } from "./dom.js";
import { connectionsPage } from "./pages/connections.js";
import { exchangePage, exchangesPage } from "./pages/exchanges.js";
import { loginPage } from "./pages/login.js";
import { overviewPage } from "./pages/overview.js";
import { operatorPoliciesPage, policiesPage } from "./pages/policies.js";
import { queuePage } from "./pages/queue.js";
import { queuesPage } from "./pages/queues.js";
import { usersPage } from "./pages/users.js";
import { vhostsPage } from "./pages/vhosts.js";
import { bannerFor } from "./parts/banner.js";
import { clusterBadge, masthead } from "./parts/masthead.js";
import { notify } from "./parts/widgets.js";
import { currentRoute } from "./routes.js";
import { Visit } from "./visit.js";

// The node answers the question about the login by itself, so any delay is its own.
const LATE_MS = 2000;
const POLICYMAKERS = ["policymaker", "administrator"];

// `tags` only tidies the menu. The node decides what each user may do.
const SECTIONS = [
  { id: "", title: "Overview", list: overviewPage },
  { id: "queues", title: "Queues", list: queuesPage, item: queuePage },
  { id: "exchanges", title: "Exchanges", list: exchangesPage, item: exchangePage },
  { id: "connections", title: "Connections", list: connectionsPage },
  { id: "policies", title: "Policies", list: policiesPage, tags: POLICYMAKERS },
  {
    id: "operator-policies",
    under: "policies",
    title: "Operator policies",
    list: operatorPoliciesPage,
    tags: POLICYMAKERS,
  },
  { id: "users", title: "Users", list: usersPage, tags: ["administrator"] },
  { id: "vhosts", title: "Vhosts", list: vhostsPage, tags: ["administrator"] },
];

const app = document.getElementById("app");
let user, visit;

function leave() {
  visit?.end();
  for (const dialog of document.querySelectorAll("dialog")) dialog.remove();
}

/** With `mayReturn` the browser has a login that may be good, and gets in once the node says so. */
function showLogin(message, { mayReturn = false } = {}) {
  leave();
  user = undefined;
  document.title = "Log in · mini-broker";
  app.replaceChildren(loginPage(enter, message));
  app.querySelector("input").focus();
  if (!mayReturn) return;
  visit = new Visit((error) => error?.code === "not_authenticated" && visit.end());
  visit.watch(() => get("login"), showPageTo);
}

function showPageTo(login) {
  user = login;
  showPage();
}

const enter = () => get("login").then(showPageTo);

/** Another tab may have logged in as someone else, or an administrator changed the tags. */
function onLogin(login) {
  if (login.name !== user.name) return location.reload();
  if (String(login.tags) !== String(user.tags)) return showPageTo(login);
  const hasChanged = JSON.stringify(login) !== JSON.stringify(user);
  user = visit.login = login;
  if (hasChanged) visit.refresh();
}

async function logOut() {
  try {
    await post("logout");
    location.reload(); // Nothing that this user saw stays in memory.
  } catch (error) {
    notify(`You may still be logged in. ${error.message}`, { lasts: true });
  }
}

function showPage() {
  leave();
  const route = currentRoute();
  const sections = SECTIONS.filter(({ tags }) => tags?.some((t) => user.tags.includes(t)) ?? true);
  const section = sections.find(({ id }) => id === route.section);
  const [badge, banner] = [h("span"), h("div", { role: "alert" })];
  const main = h("main", { tabindex: -1 });
  app.replaceChildren(masthead({ sections, section, user, badge, main, logOut }), banner, main);

  const logInAgain = () => showLogin("", { mayReturn: true });
  let failure; // Why there is no page at this address.
  function onProblem(error) {
    if (error?.code === "not_authenticated") return showLogin("Your login has ended.");
    badge.hidden = ["no_answer", "late", "login_unchecked"].includes(error?.code);
    update(banner, bannerFor(main, user, error ?? failure, logInAgain));
  }
  visit = new Visit(onProblem, user);
  visit.watch(() => get("login"), onLogin, { lateMs: LATE_MS });
  visit.watch(
    () => get("nodes"),
    (nodes) => update(badge, clusterBadge(nodes)),
  );
  try {
    const names = route.names.map(decodeURIComponent);
    const page = names.length === 2 ? section?.item : section?.list;
    if (!page) throw new Error("There is no such page for you here.");
    document.title = `${names[1] ?? section.title} · mini-broker`;
    main.append(...page(visit, ...names));
  } catch (error) {
    failure = error;
  }
  onProblem();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

addEventListener("hashchange", () => user && showPage());
document.addEventListener("visibilitychange", () => document.hidden || visit?.refresh());
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, select, dialog")) {
    event.preventDefault();
    search.select();
    search.focus();
  }
});

enter().catch((error) => {
  if (error.code === "not_authenticated") showLogin("");
  else showLogin(error.message, { mayReturn: true });
});
