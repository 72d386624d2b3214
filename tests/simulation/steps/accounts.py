"""Users and their permissions."""

from broker.admin.scope import request_session
from broker.client import connect
from broker.sessions.access.login import Login
from tests.simulator.cluster import USER, address_of


def log_in(user="ann", password="hunter2", *, via="a", vhost=""):
    return connect(f"broker://{user}:{password}@{address_of(via)}/{vhost}", timeout=5)


async def grant(cluster, user="ann", *, vhost="/", configure="", write="", read=""):
    patterns = {"configure": configure, "write": write, "read": read}
    await cluster.call("permission.set", user=user, vhost=vhost, **patterns)


async def add_user(cluster, name="ann", **permissions):
    await cluster.call("user.add", name=name, password="hunter2")
    await grant(cluster, name, **permissions)


def http_session(node, vhost="/", has_left=lambda: False):
    """What that node's HTTP listener makes for one request of the default user."""
    login = Login(node.metadata, USER)
    return request_session(node.metadata, login, ("127.0.0.1", 1), has_left, vhost)
