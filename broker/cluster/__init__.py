"""Peer links, membership, and the replicas that a node hosts."""
