"""Users' updates, in any structure and framework, to flat NumPy tensors and back."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, get_args

import numpy as np

from veilsum.arrays import Array
from veilsum.encoding.layout import DTypeName, Layout, TensorSpec, numpy_dtype
from veilsum.errors import InputError

MAX_NESTING = 8
_MAX_NAME, _MAX_DIMENSIONS = 512, 16


@dataclass(frozen=True, repr=False)
class Tensors:
    layout: Layout
    arrays: list[Array]
    """Flat, and views of the user's own where they can be."""
    _source: Any

    def arranged(self, layout: Layout) -> list[Array]:
        """The arrays in the order of `layout`, or an error that names the tensor that differs."""
        if self.layout is layout or self.layout == layout:
            return self.arrays
        own = {t.name: (t, a) for t, a in zip(self.layout.tensors, self.arrays, strict=True)}
        arrays = []
        for wanted in layout.tensors:
            if wanted.name not in own:
                raise InputError(f"{wanted.title} is missing")
            found, array = own.pop(wanted.name)
            if found.shape != wanted.shape:
                raise InputError(f"{found.title} has shape {found.shape}, not {wanted.shape}")
            if found.dtype != wanted.dtype:
                raise InputError(f"{found.title} has dtype {found.dtype}, not {wanted.dtype}")
            arrays.append(array)
        for extra, _ in own.values():
            raise InputError(f"{extra.title} is not in the model")
        return arrays

    def rebuild(self, arrays: Sequence[Array]) -> Any:
        """Tensors in this layout's order, in the update's structure, shapes and framework."""
        shaped = (a.reshape(t.shape) for t, a in zip(self.layout.tensors, arrays, strict=True))
        return _map_leaves(self._source, lambda leaf: _like(leaf, next(shaped)))

    def label(self, values: Sequence[Any]) -> Any:
        """One value per tensor, in the update's structure."""
        remaining = iter(values)
        return _map_leaves(self._source, lambda _: next(remaining))


def flatten(update: Any, *, integers: bool = False) -> Tensors:
    """Plain Python numbers, alone or in lists, are float64 unless `integers` is set."""
    # A tuple for each tensor would set off the collector, which is slow once PyTorch is loaded.
    names: list[str] = []
    leaves: list[Any] = []
    _find_leaves(update, "", 0, names, leaves)
    named = zip(names, leaves, strict=True)
    arrays = [x if type(x) is np.ndarray else _to_numpy(name, x, integers) for name, x in named]
    shapes, dtypes = (tuple(map(attrgetter(field), arrays)) for field in ("shape", "dtype"))
    layout = _layout_of(tuple(names), shapes, dtypes)
    kinds = zip(arrays, layout.flat, strict=True)
    return Tensors(layout, [np.asarray(a, dtype).ravel() for a, (_, dtype) in kinds], update)


@lru_cache(maxsize=8)
def _layout_of(
    names: tuple[str, ...], shapes: tuple[tuple[int, ...], ...], dtypes: tuple[np.dtype[Any], ...]
) -> Layout:
    """A model keeps its layout from round to round, so that is checked and measured once."""
    specs = []
    for name, shape, given in zip(names, shapes, dtypes, strict=True):
        dtype = _dtype_name(given)
        spec = TensorSpec(name, shape, dtype or "bool")
        if dtype is None:
            raise InputError(f"{spec.title} has dtype {given}, which cannot be summed")
        if not name.isprintable():
            raise InputError(f"the name of tensor {name[:40]!r} is not printable text")
        if len(name) > _MAX_NAME or len(shape) > _MAX_DIMENSIONS:
            raise InputError(
                f"tensor {name[:40]!r} is past the limit of {_MAX_NAME} characters in its name "
                f"or {_MAX_DIMENSIONS} dimensions"
            )
        specs.append(spec)
    if len({spec.name for spec in specs}) < len(specs):
        raise InputError("two tensors of the update have the same name")
    return Layout(tuple(specs))


@cache
def _dtype_name(dtype: np.dtype[Any]) -> DTypeName | None:
    return next((name for name in get_args(DTypeName) if name == dtype.name), None)


def _is_plain(node: Any, depth: int = 0) -> bool:
    """A Python number, or nested lists of them."""
    if isinstance(node, list | tuple):
        return bool(node) and depth < _MAX_DIMENSIONS and all(_is_plain(n, depth + 1) for n in node)
    return isinstance(node, int | float) and not isinstance(node, np.generic)


@lru_cache(maxsize=64)
def _may_nest(kind: type) -> bool:
    return issubclass(kind, Mapping | list | tuple)


def _find_leaves(node: Any, name: str, depth: int, names: list[str], leaves: list[Any]) -> None:
    if not _may_nest(type(node)) or _is_plain(node):  # type: ignore[arg-type]
        names.append(name)
        leaves.append(node)
        return
    if depth == MAX_NESTING:
        raise InputError(f"the update is nested past the limit of {MAX_NESTING} levels")
    for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        _find_leaves(child, f"{name}.{key}" if depth else str(key), depth + 1, names, leaves)


def _map_leaves(node: Any, replace: Callable[[Any], Any]) -> Any:
    if not _may_nest(type(node)) or _is_plain(node):  # type: ignore[arg-type]
        return replace(node)
    if isinstance(node, Mapping):
        kind = OrderedDict if isinstance(node, OrderedDict) else dict
        mapped = kind((key, _map_leaves(child, replace)) for key, child in node.items())
        if hasattr(node, "_metadata") and kind is OrderedDict:
            mapped._metadata = node._metadata  # type: ignore[attr-defined]  # load_state_dict reads it
        return mapped
    children = [_map_leaves(child, replace) for child in node]
    return children if isinstance(node, list) else getattr(node, "_make", tuple)(children)


def _torch_of(leaf: Any) -> Any:
    """PyTorch, if the leaf is its tensor. A program that has one has imported it already."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(leaf, torch.Tensor) else None


def _to_numpy(name: str, leaf: Any, integers: bool) -> Array:
    try:
        if torch := _torch_of(leaf):
            if leaf.dtype == torch.bfloat16:
                bits = leaf.detach().view(torch.int16).numpy(force=True)
                return np.asarray(bits.view(numpy_dtype("bfloat16")))
            return np.asarray(leaf.numpy(force=True))
        if not np.ma.isMaskedArray(leaf):
            return np.asarray(leaf, np.float64 if _is_plain(leaf) and not integers else None)
        fault = "is a masked array: fill it first"
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        fault = f"is not a dense array of numbers: {error}"
    raise InputError(f"{TensorSpec(name, (), 'bool').title} {fault}")


def _like(leaf: Any, array: Array) -> Any:
    torch = _torch_of(leaf)
    if torch is None:
        return array
    if not array.flags.writeable:
        array = array.copy()
    if _dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(leaf.device)
    return torch.from_numpy(array).to(leaf.device)
