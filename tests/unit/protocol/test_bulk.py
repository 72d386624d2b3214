import msgpack
from hypothesis import given
from hypothesis import strategies as st

from broker.protocol.bulk import BULK_BYTES_MIN, pack_in_pieces
from broker.protocol.frames import FrameReader, encode_frame

LARGE = bytes(range(256)) * (BULK_BYTES_MIN // 256)
VALUES = st.recursive(
    st.sampled_from([LARGE, LARGE * 3, LARGE[1:], b"", 7, "text", None]),
    lambda inner: st.lists(inner, max_size=4).map(tuple),
)


@given(VALUES)
def test_a_frame_reads_back_however_it_was_packed(value):
    assert msgpack.unpackb(b"".join(pack_in_pieces(value)), use_list=False) == value
    assert list(FrameReader(1 << 30).feed(b"".join(encode_frame(value)))) == [value]


def test_a_large_payload_is_written_without_a_copy():
    assert sum(piece is LARGE for piece in encode_frame((3, [(1, LARGE), (2, LARGE)]))) == 2


def test_no_piece_of_a_frame_is_empty():
    assert all(encode_frame((3, [(1, LARGE), (2, LARGE)])))
