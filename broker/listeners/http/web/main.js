// Shows the login form or the page that the address names.

import { get, post } from "./api.js";
import { h, update } from "./dom.js";
import { connectionsPage } from "./pages/connections.js";
import { exchangePage, exchangesPage } from "./pages/exchanges.js";
import { loginPage } from "./pages/login.js";
import { overviewPage } from "./pages/overview.js";
import { policiesPage } from "./pages/policies.js";
import { queuePage } from "./pages/queue.js";
import { queuesPage } from "./pages/queues.js";
import { usersPage } from "./pages/users.js";
import { vhostsPage } from "./pages/vhosts.js";
import { clusterBadge, masthead } from "./parts/masthead.js";
import { notify } from "./parts/widgets.js";
import { currentRoute } from "./routes.js";
import { Visit } from "./visit.js";

// `tags` only tidies the menu. The node decides what each user may do.
const SECTIONS = [
  { id: "", title: "Overview", list: overviewPage },
  { id: "queues", title: "Queues", list: queuesPage, item: queuePage },
  { id: "exchanges", title: "Exchanges", list: exchangesPage, item: exchangePage },
  { id: "connections", title: "Connections", list: connectionsPage },
  { id: "policies", title: "Policies", list: policiesPage, tags: ["policymaker", "administrator"] },
  { id: "users", title: "Users", list: usersPage, tags: ["administrator"] },
  { id: "vhosts", title: "Vhosts", list: vhostsPage, tags: ["administrator"] },
];

const app = document.getElementById("app");
let user, visit;

function leave() {
  visit?.end();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

function showLogin(message) {
  leave();
  user = undefined;
  document.title = "Log in · mini-broker";
  app.replaceChildren(loginPage(enter, message));
  app.querySelector("input").focus();
}

async function enter() {
  user = await get("whoami");
  showPage();
}

async function logOut() {
  try {
    await post("logout");
    location.reload(); // Nothing that this user saw stays in memory.
  } catch (error) {
    notify(`You are still logged in. ${error.message}`);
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

  visit = new Visit((error) => {
    if (error?.code === "not_authenticated") return showLogin("Your login has ended.");
    main.classList.toggle("stale", Boolean(error));
    if (error?.code === "no_answer") update(badge);
    update(banner, error && h("p.banner", error.message));
  });
  try {
    const names = route.names.map(decodeURIComponent);
    const page = names.length === 2 ? section?.item : section?.list;
    if (!page) throw new Error("There is no such page for you here.");
    visit.watch(
      () => get("nodes"),
      (nodes) => update(badge, clusterBadge(nodes)),
    );
    document.title = `${names[1] ?? section.title} · mini-broker`;
    main.append(...page(visit, ...names));
  } catch (error) {
    visit.end();
    update(banner, h("p.banner", error.message));
  }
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

enter().catch((error) => showLogin(error.code === "not_authenticated" ? "" : error.message));
