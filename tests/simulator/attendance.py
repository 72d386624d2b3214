"""When each node was last gone, as opposed to silent: only that excuses what cannot be undone."""

import asyncio
from contextlib import contextmanager

POLL_S = 0.25
# A minute of silence, less what polling and the closing of a link can hide.
SILENCE_S = 57


class Attendance:
    def __init__(self, cluster):
        self._cluster = cluster
        self._hosts = {name: cluster[name].host for name in cluster.names}
        self._gone_at = {}
        self._heard_at = {}  # By (listener, speaker).
        self._sent_away = []
        cluster.background(self._watch())

    @contextmanager
    def sending_away(self, name):
        """For as long as an operator wants the node out of service."""
        self._sent_away.append(name)
        self._call_the_roll()
        yield
        self._sent_away.remove(name)

    def have_stayed(self, names, since):
        self._call_the_roll()
        # The others may take a moment to learn of a return.
        return all(self._gone_at.get(name, -SILENCE_S) < since - 5 for name in names)

    async def _watch(self):
        while True:
            self._call_the_roll()
            await asyncio.sleep(POLL_S)

    def _call_the_roll(self):
        cluster, now = self._cluster, self._cluster.loop.now
        for name, machine in cluster.machines.items():
            if self._is_down(name, machine) or self._is_long_silent(name, machine):
                self._gone_at[name] = now
            self._hosts[name] = machine.host

    def _is_down(self, name, machine):
        return (
            not machine.is_up
            or machine.host is not self._hosts.get(name)
            or not machine.has_node
            or name in self._sent_away
            or bool(machine.node.replicas.fenced)
        )

    def _is_long_silent(self, name, machine):
        """Or still taken for gone, by a peer that has not heard from it since it was."""
        cluster, now, is_silent = self._cluster, self._cluster.loop.now, False
        for peer in cluster.running.replace(name, ""):
            other = cluster[peer]
            if other.has_node and other.node.links.reachable(machine.node.id):
                self._heard_at[peer, name] = now
            heard_at = self._heard_at.setdefault((peer, name), now)
            is_unheard = heard_at < now and heard_at <= self._gone_at.get(name, -1)
            is_silent |= is_unheard or now - heard_at > SILENCE_S
        return is_silent
