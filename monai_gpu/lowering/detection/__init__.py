"""Boxes and points. They are tiny, so MONAI's own functions work on them, on the host."""
