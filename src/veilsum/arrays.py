"""Names for the kinds of array that pass between layers."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float64]
Elements: TypeAlias = NDArray[np.uint64]
"""Reduced elements of the field."""
Words: TypeAlias = NDArray[np.int32]
"""Signed fixed-point values of the bulk."""
Watch: TypeAlias = Callable[[int, Array], None]
"""Is shown spans of a long vector as a pass goes over it: where each starts, and its values."""
Buffer: TypeAlias = bytes | bytearray | memoryview
