"""Setting up mirrored queues."""


async def mirror(cluster, mode, params=None, *, via="", **keys):
    definition = {"ha-mode": mode} | {f"ha-{k.replace('_', '-')}": v for k, v in keys.items()}
    if params is not None:
        definition["ha-params"] = params
    await cluster.call("policy.set", via=via, name="ha", pattern=".*", definition=definition)


async def with_unsynchronised_mirrors(cluster, **keys):
    """Master a holds 100 messages that its mirrors lack, and all hold 10 more."""
    orders = await cluster.declare("orders", node="a")
    await orders.confirm(100)
    await mirror(cluster, "all", sync_mode="manual", **keys)
    await cluster.until_shown("orders", members=list("abc"), synchronised=["a"])
    await orders.confirm(10)
    return orders
