"""Devices, host memory, transfers, errors and nested data."""
