"""Crops and padding."""
