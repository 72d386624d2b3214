"""Bringing a queue's replicas level."""


async def confirm_everywhere(cluster, traffic, count):
    """A confirm needs only a majority. This waits for the other replicas too."""
    await traffic.confirm(count)
    members = (await cluster.settled(traffic.name))["members"]
    logs = [cluster.replica(name, traffic.name).log for name in members]
    await cluster.until(lambda: len({log.durable_index for log in logs}) == 1)
