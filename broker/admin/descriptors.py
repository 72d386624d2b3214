"""How many files and sockets this process has open, and how many it may have."""

import os
import resource
from contextlib import suppress

import psutil

# Listing a descriptor takes a few microseconds, during which the node serves nobody.
_LISTED_MAX = 20_000


def open_descriptors(connections: int) -> int | None:
    """None if the system cannot say, or would take too long over that many connections."""
    with suppress(OSError):
        # From Linux 6.2 on this is the count, and before that it is 0.
        if count := os.stat("/proc/self/fd").st_size:
            return count
    if connections <= _LISTED_MAX:
        with suppress(OSError, psutil.Error):
            return psutil.Process().num_fds()
    return None


def descriptors_max() -> int | None:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if limit == resource.RLIM_INFINITY else limit
