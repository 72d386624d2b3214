"""A queue with dead letters in it."""


def with_dead_letters(cluster, client, name, count):
    """The queue `name`, empty, and `name-dead` with its dead letters and one other message."""
    dead = client.declare_queue(f"{name}-dead")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead.name}
    work = client.declare_queue(name, arguments=arguments)
    work.publish_many([b"job"] * count, expiration=0)
    cluster.wait_queue(dead.name, messages_ready=count)
    dead.publish(b"never died")
    return work, dead
