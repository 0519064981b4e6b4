"""A bundle looks for a short `_target_` in every module whose name begins with "monai", and so in ours too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def without_short_name(namespace: dict[str, Any], *names: str) -> Callable[[], list[str]]:
    """A module's `__dir__`, for classes that are named like MONAI's. The short names then mean MONAI's alone."""
    return lambda: [other for other in namespace if other not in names]
