"""Runs a chain on a batch: unwrap, lower or fall back, execute, re-wrap, explain."""
