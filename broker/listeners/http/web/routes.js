// Addresses within the page: #/SECTION/VHOST/NAME?QUERY.

export const href = (...segments) => `#/${segments.map(encodeURIComponent).join("/")}`;

export function currentRoute() {
  const [, segments, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [section, ...names] = segments.split("/");
  return { section, names, query: new URLSearchParams(query) };
}

/** Notes a list's search and order in the address, for reloads, links and the Back button. */
export function rememberQuery(values) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value));
  history.replaceState(null, "", href(currentRoute().section) + (query.size ? `?${query}` : ""));
}
