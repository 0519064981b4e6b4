"""Lowerings of the transforms that read files."""
