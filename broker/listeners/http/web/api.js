// The management API. URLs are relative, so the page also works under a proxy's prefix.

const READ_TIMEOUT_MS = 8_000;
const WRITE_TIMEOUT_MS = 40_000;
// The failures of a node that say for certain that it did nothing.
const REFUSALS = ["publish_refused", "login_unchecked", "stale"];

export class ApiError extends Error {
  /** `code` is the API's `error`, or "no_answer". One `isInDoubt` may yet take effect. */
  constructor(code, message, isInDoubt = false) {
    super(message);
    Object.assign(this, { code, isInDoubt });
  }
}

/** A template tag that escapes each name: path`queues/${vhost}/${name}`. */
export function path(parts, ...names) {
  // A browser resolves these two however they are escaped, which would reach another object.
  const dots = names.find((name) => name === "." || name === "..");
  if (dots) throw new Error(`A browser cannot address the name "${dots}". Use the broker command.`);
  return String.raw(parts, ...names.map(encodeURIComponent));
}

async function request(method, url, body, changes = method !== "GET") {
  let response, text;
  try {
    response = await fetch(`api/${url}`, {
      method,
      headers: { "Content-Type": "application/json", "X-Requested-With": "fetch" },
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : WRITE_TIMEOUT_MS),
    });
    text = await response.text();
  } catch {
    throw new ApiError("no_answer", "This node is not answering.", changes);
  }
  const isJson = text && response.headers.get("Content-Type")?.includes("json");
  const answer = isJson ? JSON.parse(text, keepDigits) : null;
  if (response.ok) return answer;
  const isInDoubt = changes && response.status >= 500 && !REFUSALS.includes(answer?.error);
  const reason = answer?.reason ?? `The answer was HTTP ${response.status}.`;
  throw new ApiError(answer?.error, reason, isInDoubt);
}

/** A 64-bit id in a header must be shown neither rounded nor as text. */
function keepDigits(key, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded ? JSON.rawJSON(context.source) : value;
}

export const get = (url, query) =>
  request("GET", query ? `${url}?${new URLSearchParams(query)}` : url);
export const put = (url, body) => request("PUT", url, body);
export const patch = (url, body) => request("PATCH", url, body);
export const post = (url, body = {}) => request("POST", url, body);
export const remove = (url) => request("DELETE", url);
/** A POST that changes nothing in the cluster, so its failure leaves no doubt. */
export const ask = (url, body = {}) => request("POST", url, body, false);

/** As `get`, but undefined if there is no such thing. */
export const find = (url) =>
  get(url).catch((error) => {
    if (error.code !== "not_found") throw error;
  });

export async function requireFree(url) {
  if (await find(url)) throw new Error("That name is taken.");
}

/** A PUT for an "Add" form, which must not replace what already has that name. */
export const create = (url, body) => requireFree(url).then(() => put(url, body));

/** For the second of two requests, whose failure must not read as if nothing had happened. */
export const after = (done, pending) =>
  pending.catch((error) => {
    const message = `${done}, but the rest failed: ${error.message}`;
    throw new ApiError(error.code, message, error.isInDoubt);
  });

/** A failure in words. One that may yet take effect must not read as a refusal. */
export const explain = (error) =>
  error.isInDoubt
    ? "The outcome is not known: this may have happened, or may still happen. " +
      `Check before you try again. (${error.message})`
    : error.message;
