"""Batched, fused, on-device augmentation for ordinary MONAI chains."""

__version__ = "0.1.0"

__all__: list[str] = []
