"""Loaders, and the threads, workers and streams behind them."""
