import pytest

from broker.replication.backfill import Backfill
from broker.storage import log_end
from tests.simulator.loop import current_host


@pytest.fixture
def in_segments(monkeypatch):
    """Every batch skips the journal, as a large one does, for a story about a replica's files."""
    monkeypatch.setattr(log_end, "DIRECT_BYTES", 0)


@pytest.fixture
def withholding(monkeypatch):
    """The nodes that leave a request for bodies unanswered."""
    names, on_fetch = set(), Backfill.on_fetch

    def answer_unless_withholding(backfill, *request):
        if current_host().name not in names:
            on_fetch(backfill, *request)

    monkeypatch.setattr(Backfill, "on_fetch", answer_unless_withholding)
    return names
