"""The main process's share of a batch: the copy, the tail and the streams."""
