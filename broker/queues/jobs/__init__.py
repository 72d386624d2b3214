"""The work of a queue's leader that has to wait: moving dead letters, purging and peeking."""
