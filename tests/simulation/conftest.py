import pytest

from broker.storage import log_end


@pytest.fixture
def in_segments(monkeypatch):
    """Every batch skips the journal, as a large one does, for a story about a replica's files."""
    monkeypatch.setattr(log_end, "DIRECT_BYTES", 0)
