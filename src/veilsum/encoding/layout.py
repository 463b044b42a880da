"""The names, shapes and dtypes of an update's tensors: all that the server learns of its form."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from veilsum import memory
from veilsum.arrays import Array
from veilsum.errors import InputError
from veilsum.wire.blob import Blob
from veilsum.wire.codec import Record

MAX_TENSORS = 20_000
MAX_PARAMETERS = 1 << 31
_RUN_VALUES = 1 << 14
DTypeName = Literal[
    "float16", "bfloat16", "float32", "float64", "bool",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


@cache
def numpy_dtype(name: str) -> np.dtype[np.generic]:
    if name == "bfloat16":
        import ml_dtypes

        name = ml_dtypes.bfloat16.__name__  # the import tells NumPy of it
    return np.dtype(name)


class TensorSpec(Record, frozen=True, array_like=True, gc=False):
    name: Annotated[str, Meta(max_length=512)]
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, le=1 << 31)], ...], Meta(max_length=16)]
    dtype: DTypeName

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def title(self) -> str:
        """How errors name it."""
        return f"tensor {self.name!r}" if self.name else "the array"

    def __repr__(self) -> str:
        return f"{self.name!r} ({self.dtype}, shape {self.shape})"


class Run(NamedTuple):
    """One large tensor, or small neighbours of one dtype, which are cheaper to handle as one."""

    first: int
    dtype: np.dtype[np.generic]
    spans: list[slice]

    @property
    def size(self) -> int:
        return int(self.spans[-1].stop) if self.spans else 0

    def join(self, arrays: Sequence[Array]) -> Array:
        own = arrays[self.first : self.first + len(self.spans)]
        return own[0] if len(own) == 1 else np.concatenate(own)


class Layout(Record, frozen=True, dict=True, cache_hash=True):
    tensors: Annotated[tuple[TensorSpec, ...], Meta(max_length=MAX_TENSORS)] = ()

    def __post_init__(self) -> None:
        if len(self.tensors) > MAX_TENSORS or self.size > MAX_PARAMETERS:
            raise InputError(
                f"an update is past the limit of {MAX_TENSORS} tensors or {MAX_PARAMETERS} values"
            )

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, [tensor.shape for tensor in self.tensors]))

    @cached_property
    def flat(self) -> list[tuple[int, np.dtype[np.generic]]]:
        """Each tensor's size and NumPy dtype."""
        return [(math.prod(tensor.shape), numpy_dtype(tensor.dtype)) for tensor in self.tensors]

    @cached_property
    def runs(self) -> list[Run]:
        runs: list[Run] = []
        for index, (size, dtype) in enumerate(self.flat):
            last = runs[-1] if runs else None
            if last is None or last.dtype != dtype or last.size + size > _RUN_VALUES:
                runs.append(last := Run(index, dtype, []))
            last.spans.append(slice(last.size, last.size + size))
        return runs

    def blob(self, arrays: Sequence[Array]) -> Blob:
        """Flat tensors end to end. Only small ones are copied."""
        return Blob(*(run.join(arrays) for run in self.runs))

    def arrays(self, blob: Blob) -> list[Array]:
        """The flat, read-only tensors in a `blob`."""
        parts = blob.split([run.size * run.dtype.itemsize for run in self.runs], "the model")
        pairs = zip(parts, self.runs, strict=True)
        return self._split(np.frombuffer(part, run.dtype) for part, run in pairs)

    def empty(self) -> list[Array]:
        """Flat tensors, yet to be written."""
        return self._split(memory.empty(run.size, run.dtype) for run in self.runs)

    def _split(self, joined: Iterable[Array]) -> list[Array]:
        pairs = zip(joined, self.runs, strict=True)
        return [values[span] for values, run in pairs for span in run.spans]

    def named(self, arrays: list[Array]) -> dict[str, Array]:
        """Flat tensors, back in shape and by name."""
        return {t.name: a.reshape(t.shape) for t, a in zip(self.tensors, arrays, strict=True)}
