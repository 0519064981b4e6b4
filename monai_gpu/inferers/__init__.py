"""Sliding windows whose scores are post-processed as they become final."""
