"""A bundle looks for a short `_target_` in every module whose name begins with "monai", and so in ours too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def without_short_name(namespace: dict[str, Any], name: str) -> Callable[[], list[str]]:
    """A module's `__dir__`, for a class that is named like one of MONAI's. The short name then means MONAI's alone."""
    return lambda: [other for other in namespace if other != name]
