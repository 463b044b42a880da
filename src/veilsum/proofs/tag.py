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
from veilsum.arrays import Array, Elements, Floats, Words
from veilsum.crypto import field
from veilsum.crypto.hashing import derive
from veilsum.crypto.streams import Stream

_ROW, _COLUMNS = 1024, 5
_STACK_ROWS = 16
_CHUNK = 16 * _STACK_ROWS * _ROW
"""With fewer than 500 products to a call, NumPy would hold the GIL."""
_WORDS_PER_THREAD = 1 << 21


class Tagger:
    """The tags of one view."""

    def __init__(self, secret: bytes, view: bytes) -> None:
        self._key = derive(secret, "tag", view)

    def of_lane(self, lane: Elements) -> int:
        return field.dot(_vector(self._key, "lane", len(lane)), lane)

    def of_words(self, words: Words) -> int:
        return self.running(words).finish()

    def running(self, words: Words) -> "RunningTag":
        return RunningTag(self._key, words)

    def pads(self, places: Sequence[int]) -> tuple[int, int]:
        """The summed pads of the members at these places: the bulk's, and the lane's."""
        pads = _vector(self._key, "pads", 2 * (max(places) + 1)).tolist()
        return sum(pads[2 * i] for i in places), sum(pads[2 * i + 1] for i in places)


class RunningTag:
    """The bulk's tag, taken span by span on another pass over the words, while they are in cache.

    Threads may show it spans of any size, in any order. Show it every word once, or none.
    """

    def __init__(self, key: bytes, words: Words) -> None:
        self._key, self._words = key, words
        entries = Stream(derive(key, "matrix")).read(_ROW * _COLUMNS, np.int16) >> 3
        self._matrix = entries.reshape(_COLUMNS, _ROW).astype(np.float64).T
        self._products = np.zeros((-(-len(words) // _ROW), _COLUMNS))
        self._shared_rows: list[tuple[int, Floats]] = []
        """Products with part of a row, whose rest another thread may hold."""
        self._shown = False

    def take(self, start: int, values: Array) -> None:
        """The words from `start` on, as they are or as float64."""
        self._shown = True
        if values.dtype != np.float64:
            buffer = memory.empty(min(_CHUNK, len(values)))
            for done in range(0, len(values), _CHUNK):
                part = values[done : done + _CHUNK]
                buffer[: len(part)] = part
                self.take(start + done, buffer[: len(part)])
            return
        while len(values):
            row, offset = divmod(start, _ROW)
            if offset or len(values) < _ROW:
                count = min(len(values), _ROW - offset)
                self._shared_rows.append((row, values[:count] @ self._matrix[offset:][:count]))
            else:
                # Stacks of small products: BLAS would start threads of its own for a large one.
                stack = min(len(values) // _ROW, _STACK_ROWS)
                count = len(values) - len(values) % (stack * _ROW)
                out = self._products[row : row + count // _ROW].reshape(-1, stack, _COLUMNS)
                np.matmul(values[:count].reshape(-1, stack, _ROW), self._matrix, out=out)
            start, values = start + count, values[count:]

    def finish(self) -> int:
        def take_run(places: Sequence[int]) -> None:
            if places:
                self.take(places[0], self._words[places[0] : places[-1] + 1])

        if not self._shown:
            cores.spread(take_run, range(len(self._words)), least=_WORDS_PER_THREAD)
        for row, product in self._shared_rows:
            self._products[row] += product
        products = field.from_signed(self._products.ravel())
        return field.dot(_vector(self._key, "bulk", len(products)), products)


def _vector(key: bytes, purpose: str, count: int) -> Array:
    """Not reduced, which inner products and sums do not need."""
    return Stream(derive(key, purpose)).read(count, np.uint64)
