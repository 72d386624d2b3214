"""Users and their permissions."""

from broker.client import connect
from tests.simulator.cluster import address_of


def log_in(user="ann", password="hunter2", *, via="a", vhost=""):
    return connect(f"broker://{user}:{password}@{address_of(via)}/{vhost}", timeout=5)


async def grant(cluster, user="ann", *, vhost="/", configure="", write="", read=""):
    patterns = {"configure": configure, "write": write, "read": read}
    await cluster.call("permission.set", user=user, vhost=vhost, **patterns)


async def add_user(cluster, name="ann", **permissions):
    await cluster.call("user.add", name=name, password="hunter2")
    await grant(cluster, name, **permissions)
