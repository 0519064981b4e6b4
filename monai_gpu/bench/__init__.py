"""Benchmarks, each a plain function that returns its figures."""
