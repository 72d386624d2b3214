"""What a purge promises: it takes every waiting message, none that came later, and counts them."""

from math import inf


class Purge:
    def __init__(self, clock):
        self._clock = clock
        self.began_at = clock()
        self.ended_at = inf
        self.count = inf  # Unless it is answered, it may have taken any number, or none.

    def answered(self, count):
        self.count = count
        self.ended_at = self._clock()

    def unanswered(self, doubt_s):
        self.ended_at = self._clock() + doubt_s


class Purges:
    def __init__(self, name, clock):
        self._name, self._clock = name, clock
        self._all = []

    def begin(self):
        self._all.append(purge := Purge(self._clock))
        return purge

    def check_first_delivery(self, line, subscribed_at):
        """For a message that no consumer has had, so that it waited ever since its confirm."""
        for purge in self._all:
            if purge.count < inf and line.confirmed_at is not None:
                outlived = line.confirmed_at < purge.began_at and purge.ended_at < subscribed_at
                assert not outlived, f"{self._name}: {line} outlived a purge"

    def unexplained(self, missing):
        """Those of the missing lines that no purge can have taken and counted."""
        missing = sorted(missing, key=lambda line: line.sent_at)
        for purge in sorted(self._all, key=lambda purge: purge.ended_at):
            in_reach = sum(line.sent_at < purge.ended_at for line in missing)
            del missing[: min(in_reach, purge.count)]
        return missing
