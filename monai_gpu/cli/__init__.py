"""The commands behind ``python -m monai_gpu``."""
