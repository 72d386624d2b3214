"""A replica's files: segments, checkpoints, term and vote."""
