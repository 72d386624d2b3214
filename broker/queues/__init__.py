"""A queue's replicated state, and its leader's dispatcher. No I/O."""
