"""Names one definition, so that a command can depend on its being as it was read."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from broker.catalog.definitions import User
from broker.catalog.vhost import VirtualHost


class Subject(NamedTuple):
    kind: Literal["user", "vhost", "policy", "operator policy", "permission", "topic permission"]
    vhost: str = ""
    name: str = ""  # Of the user or the policy.
    exchange: str = ""

    def state_in(self, users: Mapping[str, User], vhosts: Mapping[str, VirtualHost]) -> object:
        """A value that survives being logged, or None if there is no such definition."""
        if self.kind == "user":
            user = users.get(self.name)
            return user and (user.id, user.tags)
        if (vhost := vhosts.get(self.vhost)) is None:
            return None
        if self.kind == "vhost":
            return vhost.id
        if self.kind == "permission":
            return vhost.permissions.get(self.name)
        if self.kind == "topic permission":
            return vhost.topic_permissions.get((self.name, self.exchange))
        policy = vhost.policy_table(self.kind == "operator policy").get(self.name)
        return policy and policy.pack()
