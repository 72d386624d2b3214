"""The replicas on this node, and the queues that it leads."""
