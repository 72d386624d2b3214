// Addresses within the page: #/SECTION/VHOST/NAME?QUERY.

export const href = (...segments) => `#/${segments.map(encodeURIComponent).join("/")}`;

export function currentRoute() {
  const [, segments, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [section, ...names] = segments.split("/");
  return { section, names, query: new URLSearchParams(query) };
}

const queries = new Map();

/** The address of a list, with the search and order that it had when it was last shown. */
export const listHref = (section) => href(section) + (queries.get(section) ?? "");

/** Notes a list's search and order in the address, for reloads, links and the Back button. */
export function rememberQuery(values) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value));
  const { section } = currentRoute();
  queries.set(section, query.size ? `?${query}` : "");
  history.replaceState(null, "", listHref(section));
}

/** Leaves the page of something that has been deleted, unless the reader has gone on already. */
export function backToList(visit) {
  if (!visit.hasEnded) location.replace(listHref(currentRoute().section));
}
