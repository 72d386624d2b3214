// What every page says when its figures are not live, or its node may be out of date.

import { h } from "../dom.js";
import { button, name } from "./widgets.js";

// After these the node has declined to vouch for what is on the page, so it is taken away.
const WITHHELD = ["stale", "login_unchecked"];

/** Marks `main`, and returns the banner, if any. `error` is what keeps the page from refreshing. */
export function bannerFor(main, { node, stale }, error, logInAgain) {
  main.classList.toggle("stale", Boolean(error));
  main.hidden = WITHHELD.includes(error?.code);
  if (error?.code === "login_unchecked") {
    return h(
      "p.banner",
      "This node is starting or cut off, so it may be out of date and cannot check your login. ",
      "The page comes back when it has caught up. ",
      button("Log in to see its own state", logInAgain),
    );
  }
  if (stale && (!error || error.code === "stale")) {
    return h(
      "p.banner",
      [name(node), ` may be out of date: ${stale}. `],
      error ? "Until it catches up it does not show this page. " : "This is only its own view. ",
      "Try another node.",
    );
  }
  return error && h("p.banner", error.message);
}
