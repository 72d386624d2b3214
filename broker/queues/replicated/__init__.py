"""What every replica of a queue holds. It is deterministic, and part of the disk format."""
