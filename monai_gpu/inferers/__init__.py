"""Sliding windows whose scores are post-processed as they become final."""

from monai_gpu.inferers.postprocessing import streamable

__all__ = ["streamable"]
