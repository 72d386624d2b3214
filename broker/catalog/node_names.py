"""RabbitMQ names a node `prefix@host`. This finds the nodes of ours that such names stand for."""

from collections.abc import Iterable, Mapping, Sequence

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class NodeNames:
    """`hosts` has, for each of our nodes by name, what its machine is called. Nothing is looked up
    in DNS: the file's hosts may be gone, or be another network's."""

    def __init__(self, hosts: Mapping[str, Sequence[str]]) -> None:
        self._hosts = hosts
        self._paired: dict[str, str] = {}

    def pair(self, names: Iterable[str]) -> None:
        """Gives each of a file's names a node of its own, while its host has one to spare."""
        wanted = sorted(set(names))
        self._paired = {name: name for name in wanted if name in self._hosts}
        for is_namesake_only in True, False:
            for name in wanted:
                prefix = name.partition("@")[0]
                nodes = self._on_host_of(name)
                if is_namesake_only:
                    nodes = [node for node in nodes if node == prefix]
                if nodes and name not in self._paired:
                    self._paired[name] = min(nodes, key=list(self._paired.values()).count)

    def ours(self, name: str) -> str | None:
        return self._paired.get(name)

    def theirs(self, name: str) -> str:
        if "@" in name or name not in self._hosts:
            return name
        host = self._hosts[name][0]
        return f"rabbit@{name if _is_address(host) else host}"

    def _on_host_of(self, name: str) -> list[str]:
        if not (host := name.partition("@")[2]):
            return []
        known = {
            node: [node.rpartition("@")[2], *hosts] for node, hosts in sorted(self._hosts.items())
        }
        for is_same in _is_same_name, _is_short_for:
            if found := [node for node in known if any(is_same(host, it) for it in known[node])]:
                return found
        return []


def _is_same_name(one: str, other: str) -> bool:
    one = one.lower()
    other = other.lower()
    return one == other or (one in LOOPBACK_HOSTS and other in LOOPBACK_HOSTS)


def _is_short_for(one: str, other: str) -> bool:
    short, full = sorted((one.lower(), other.lower()), key=len)
    return not _is_address(full) and full.startswith(f"{short}.")


def _is_address(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdigit()
