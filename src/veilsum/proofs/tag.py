"""Tags, by which members check the peer sum: secret linear maps into the field.

    tag(x) = <r, x>,  and member i sums  tag(x_i) + pad_i  beside  x_i.

The pads hide r, so a server that alters the sum by e must guess <r, e>. For the bulk, r is never
written out. The words fill pages of 1024 lines of 32. Each page is first multiplied by one secret
5 x 1024 matrix of 13-bit entries, exactly, in float64; a column that is not zero survives that but
for a chance of 2^-65. The few results then meet a uniform field vector. A forgery passes with
probability under 2^-60, at the cost of one pass over the words.
"""

from collections.abc import Sequence

import numpy as np

from veilsum import cores, memory
from veilsum.arrays import Array, Elements, Floats, Words
from veilsum.crypto import field
from veilsum.crypto.hashing import derive
from veilsum.crypto.streams import Stream

_ROWS, _LINES, _WIDTH = 5, 1024, 32
_PAGE = _LINES * _WIDTH
"""BLAS is quickest at this shape, and would start threads of its own for a much larger one."""
_CHUNK = 8 * _PAGE
"""With fewer than 500 products to a call, NumPy would hold the GIL."""
_WORDS_PER_THREAD = 1 << 21
_LANE, _PADS, _MATRIX, _BULK = range(0, 4 << 32, 1 << 32)
"""The block of the view's keystream at which each secret begins."""


class Tagger:
    """The tags of one view."""

    def __init__(self, secret: bytes, view: bytes) -> None:
        self._stream = Stream(derive(secret, "tag", view))

    def of_lane(self, lane: Elements) -> int:
        return field.dot(_vector(self._stream, _LANE, len(lane)), lane)

    def of_words(self, words: Words) -> int:
        return self.running(words).finish()

    def running(self, words: Words) -> "RunningTag":
        return RunningTag(self._stream, words)

    def pads(self, places: Sequence[int]) -> tuple[int, int]:
        """The summed pads of the members at these places: the bulk's, and the lane's."""
        pads = _vector(self._stream, _PADS, 2 * (max(places) + 1)).tolist()
        return sum(pads[2 * i] for i in places), sum(pads[2 * i + 1] for i in places)


class RunningTag:
    """The bulk's tag, taken span by span on another pass over the words, while they are in cache.

    Threads may show it spans of any size, in any order. Show it every word once, or none.
    """

    def __init__(self, stream: Stream, words: Words) -> None:
        self._stream, self._words = stream, words
        lines = min(_LINES, -(-len(words) // _WIDTH))
        entries = stream.read(_ROWS * lines, np.int16, block=_MATRIX) >> 3
        self._matrix = entries.reshape(_ROWS, lines).astype(np.float64)
        self._products = np.zeros((-(-len(words) // _PAGE), _ROWS, _WIDTH))
        self._parts: list[tuple[Floats, Floats]] = []
        """Where a product with part of a page belongs. Another thread may hold the page's rest."""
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
            count = self._take_some(start, values)
            start, values = start + count, values[count:]

    def _take_some(self, start: int, values: Floats) -> int:
        """Whole pages, or else whole lines, or else part of one line. Returns how many words."""
        page, offset = divmod(start, _PAGE)
        if not offset and (pages := len(values) // _PAGE):
            whole = values[: pages * _PAGE].reshape(pages, _LINES, _WIDTH)
            np.matmul(self._matrix, whole, out=self._products[page : page + pages])
            return whole.size
        line, column = divmod(offset, _WIDTH)
        width = min(len(values), _WIDTH - column)
        lines = min(len(values) // _WIDTH, _LINES - line) if width == _WIDTH else 1
        product = self._matrix[:, line:][:, :lines] @ values[: lines * width].reshape(lines, width)
        self._parts.append((self._products[page, :, column : column + width], product))
        return lines * width

    def finish(self) -> int:
        def take_run(places: Sequence[int]) -> None:
            if places:
                self.take(places[0], self._words[places[0] : places[-1] + 1])

        if not self._shown:
            cores.spread(take_run, range(len(self._words)), least=_WORDS_PER_THREAD)
        for place, product in self._parts:
            place += product
        products = field.from_signed(self._products.ravel())
        return field.dot(_vector(self._stream, _BULK, len(products)), products)


def _vector(stream: Stream, block: int, count: int) -> Array:
    """Not reduced, which inner products and sums do not need."""
    return stream.read(count, np.uint64, block=block)
