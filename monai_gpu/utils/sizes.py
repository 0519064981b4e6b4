"""Amounts of memory, as people write them."""

from __future__ import annotations

import math
import re
from numbers import Real
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", re.IGNORECASE)


def parse_size(size: Any, name: str) -> int:
    """The bytes in a number, or in a string such as "8GB" (8 * 1000**3) or "1.5 GiB" (1.5 * 1024**3)."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        return round(float(number) * math.pow(1024 if binary else 1000, " kmgt".index((prefix or " ").lower())))
    if isinstance(size, Real) and not isinstance(size, bool) and math.isfinite(size):
        whole = int(float(size))
        if whole == size and whole >= 0:
            return whole
    raise ValueError(f'{name} must be a whole number of bytes, or a size with a unit such as "8GB", not {size!r}.')


def format_size(size: float) -> str:
    """`size` bytes in decimal units, to three digits."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
