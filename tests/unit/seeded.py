"""Property tests that draw the same examples on every run."""

from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, database=None)
