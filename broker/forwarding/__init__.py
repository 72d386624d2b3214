"""The way from a client's node to a queue's leader, which may be on any node."""
