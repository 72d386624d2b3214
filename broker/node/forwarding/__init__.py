"""From the client's node to a queue's leader: batches, and repeating them after a failover."""
