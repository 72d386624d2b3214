// The management API. URLs are relative, so the page also works under a proxy's prefix.

const READ_TIMEOUT_MS = 8_000;
const WRITE_TIMEOUT_MS = 40_000;

class ApiError extends Error {
  /** `code` is the API's `error`, or "no_answer". */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** A template tag that escapes each name: path`queues/${vhost}/${name}`. */
export function path(parts, ...names) {
  // A browser resolves these two however they are escaped, which would reach another object.
  const dots = names.find((name) => name === "." || name === "..");
  if (dots) throw new Error(`A browser cannot address the name "${dots}". Use the broker command.`);
  return String.raw(parts, ...names.map(encodeURIComponent));
}

async function request(method, url, body) {
  const reads = method === "GET";
  let response, text;
  try {
    response = await fetch(`api/${url}`, {
      method,
      headers: { "Content-Type": "application/json", "X-Requested-With": "fetch" },
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.timeout(reads ? READ_TIMEOUT_MS : WRITE_TIMEOUT_MS),
    });
    text = await response.text();
  } catch {
    const doubt = reads ? "" : " It may or may not have acted.";
    throw new ApiError("no_answer", `This node is not answering.${doubt}`);
  }
  const isJson = text && response.headers.get("Content-Type")?.includes("json");
  const answer = isJson ? JSON.parse(text, keepDigits) : null;
  if (response.ok) return answer;
  throw new ApiError(answer?.error, answer?.reason ?? `The answer was HTTP ${response.status}.`);
}

/** A 64-bit id in a header must not be shown rounded. */
function keepDigits(key, value, context) {
  return Number.isInteger(value) && !Number.isSafeInteger(value) ? context.source : value;
}

export const get = (url, query) =>
  request("GET", query ? `${url}?${new URLSearchParams(query)}` : url);
export const put = (url, body) => request("PUT", url, body);
export const post = (url, body = {}) => request("POST", url, body);
export const remove = (url) => request("DELETE", url);

/** A PUT for an "Add" form, which must not replace what already has that name. */
export async function create(url, body) {
  try {
    await get(url);
  } catch (error) {
    if (error.code === "not_found") return put(url, body);
    throw error;
  }
  throw new Error("That name is taken.");
}
