"""Tags, by which members check the peer sum: secret linear maps into the field.

    tag(x) = <r, x>,  and member i sums  tag(x_i) + pad_i  beside  x_i.

The pads hide r, so a server that alters the sum by e must guess <r, e>. For the bulk, r is never
written out. Each row of 1024 words is first multiplied by one secret 1024 x 5 matrix of 13-bit
entries, exactly, in float64; a row that is not zero survives that but for a chance of 2^-65. The
few results then meet a uniform field vector. A forgery passes with probability under 2^-60, at
the cost of one pass over the words.
"""

from collections.abc import Sequence

import numpy as np

from veilsum import cores, memory
from veilsum.arrays import Array, Elements, Words
from veilsum.crypto import field
from veilsum.crypto.hashing import derive
from veilsum.crypto.streams import Stream

_ROW, _COLUMNS = 1024, 5
_STACK_ROWS = 16
_CHUNK = 16 * _STACK_ROWS * _ROW
"""With fewer than 500 products to a call, NumPy would hold the GIL."""


class Tagger:
    """The tags of one view."""

    def __init__(self, secret: bytes, view: bytes) -> None:
        self._key = derive(secret, "tag", view)

    def of_lane(self, lane: Elements) -> int:
        return field.dot(self._vector("lane", len(lane)), lane)

    def of_words(self, words: Words) -> int:
        if not len(words):
            return 0
        entries = Stream(derive(self._key, "matrix")).read(_ROW * _COLUMNS, np.int16) >> 3
        matrix = entries.reshape(_COLUMNS, _ROW).astype(np.float64).T
        rows = -(-len(words) // _ROW)
        # Stacks of small products: BLAS would start threads of its own for one large product.
        stack = min(rows, _STACK_ROWS)
        products = np.empty((-(-rows // stack), stack, _COLUMNS))

        def multiply(starts: Sequence[int]) -> None:
            buffer = memory.empty(min(_CHUNK, len(products) * stack * _ROW))
            for start in starts:
                part = words[start : start + _CHUNK]
                first, count = start // (stack * _ROW), -(-len(part) // (stack * _ROW))
                values = buffer[: count * stack * _ROW]
                values[: len(part)] = part
                values[len(part) :] = 0
                np.matmul(values.reshape(count, stack, _ROW), matrix, out=products[first:][:count])

        cores.spread(multiply, range(0, len(words), _CHUNK), least=8)
        return field.dot(self._vector("bulk", products.size), field.from_signed(products.ravel()))

    def pads(self, places: Sequence[int]) -> tuple[int, int]:
        """The summed pads of the members at these places: the bulk's, and the lane's."""
        pads = self._vector("pads", 2 * (max(places) + 1)).tolist()
        return sum(pads[2 * i] for i in places), sum(pads[2 * i + 1] for i in places)

    def _vector(self, purpose: str, count: int) -> Array:
        """Not reduced, which inner products and sums do not need."""
        return Stream(derive(self._key, purpose)).read(count, np.uint64)
