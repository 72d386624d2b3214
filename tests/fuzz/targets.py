"""Each target takes any bytes, and raises only if the broker is at fault."""

from tests.fuzz.clients import amqp, amqp_stranger, native, native_stranger, operations
from tests.fuzz.codecs import codecs
from tests.fuzz.files import files
from tests.fuzz.peers import peer

TARGETS = {
    target.__name__: target
    for target in (native, operations, native_stranger, amqp, amqp_stranger, peer, codecs, files)
}

if __name__ == "__main__":
    print(*TARGETS)
