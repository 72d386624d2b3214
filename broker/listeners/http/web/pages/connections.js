import { path, remove } from "../api.js";
import { h } from "../dom.js";
import { duration } from "../format.js";
import { confirm } from "../parts/forms.js";
import { listPage } from "../parts/list.js";
import { actionsColumn, figure, rateColumn } from "../parts/table.js";
import { button, name, status } from "../parts/widgets.js";

const text = (title, key) => ({ title, sort: key, cell: (row) => name(row[key]) });

function client({ name: address, client_properties: properties }) {
  const given = [properties?.connection_name, properties?.product];
  const label = given.filter((each) => each && typeof each === "string").join(" · ");
  return [name(address), label && h("small", name(label))];
}

export function connectionsPage(visit) {
  const close = (connection) =>
    confirm(visit, {
      title: "Close connection",
      subject: connection.name,
      vhost: connection.vhost,
      consequence: "Its unacked messages go back to their queues. The client may connect again.",
      act: () => remove(path`connections/${connection.name}`),
      done: "Connection closed.",
    });
  const columns = [
    { title: "Client", sort: "name", cell: client },
    text("User", "user"),
    text("Vhost", "vhost"),
    text("Node", "node"),
    text("Protocol", "protocol"),
    {
      title: "State",
      sort: "state",
      cell: ({ state }) => status(state === "running" ? "good" : "warn", state),
    },
    figure("Channels", (row) => row.channels, "channels"),
    rateColumn("In", "publish"),
    rateColumn("Out", "deliver_get"),
    figure("Open for", (row) => Math.max(1, Date.now() - row.connected_at), null, duration),
    actionsColumn((row) => button("Close", () => close(row), "danger")),
  ];
  const searchedBy = "client, user or vhost";
  return listPage(visit, { title: "Connections", kind: "connections", columns, searchedBy });
}
