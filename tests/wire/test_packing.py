import numpy as np
import pytest

from veilsum.wire.packing import pack, packed_size, unpack


@pytest.mark.parametrize("count", [1, 7, 8, 1001])
def test_every_width_comes_back_from_the_stated_size(count):
    rng = np.random.default_rng(count)
    for width in range(8, 64):
        values = rng.integers(0, 1 << width, count)
        values[0] = (1 << width) - 1
        data = b"".join(plane.tobytes() for plane in pack(values, width))
        assert len(data) == packed_size(count, width) < count * width / 8 + 7
        assert unpack(data, count, width, np.int64).tolist() == values.tolist()


@pytest.mark.parametrize(("dtype", "width"), [("u1", 8), ("u2", 11), ("u4", 24), ("u4", 29)])
def test_bits_above_the_width_are_dropped(dtype, width):
    values = np.frombuffer(np.random.default_rng(0).bytes(400), dtype)
    data = b"".join(plane.tobytes() for plane in pack(values, width))
    found = unpack(data, len(values), width, dtype)
    assert found.dtype == dtype
    assert found.tolist() == [value % (1 << width) for value in values.tolist()]
