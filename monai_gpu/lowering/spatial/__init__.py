"""Flips, warps, resizes and deformations."""
