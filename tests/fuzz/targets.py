"""Each target takes any bytes, and raises only if the broker is at fault."""

from tests.fuzz.backups import backup, backup_forged
from tests.fuzz.clients import amqp, amqp_stranger, native, native_stranger, operations
from tests.fuzz.codecs import codecs
from tests.fuzz.files import files
from tests.fuzz.journal import journal
from tests.fuzz.peers import peer
from tests.fuzz.rows import rows
from tests.fuzz.starts import journal_forged, rows_forged, start

TARGETS = {
    target.__name__: target
    for target in (
        *(native, operations, native_stranger, amqp, amqp_stranger, peer, codecs),
        *(files, journal, rows, start, backup),
        *(journal_forged, rows_forged, backup_forged),
    )
}

if __name__ == "__main__":
    print(*TARGETS)
