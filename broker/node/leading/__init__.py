"""The queues that this node leads, joined to their replicas and to other nodes."""
