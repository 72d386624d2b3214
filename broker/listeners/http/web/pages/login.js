import { ask } from "../api.js";
import { h } from "../dom.js";
import { text, wide } from "../parts/fields.js";
import { form } from "../parts/forms.js";
import { brand } from "../parts/masthead.js";

export function loginPage(onLogin, problem) {
  const fields = {
    username: wide(text("User", { required: true, autocomplete: "username" })),
    password: wide(text("Password", { type: "password", autocomplete: "current-password" })),
  };
  const submit = (credentials) => ask("login", credentials).then(onLogin);
  return h(
    "main.login",
    h("h1", brand()),
    h("div.card", form({ fields, verb: "Log in", submit, problem })),
  );
}
