"""Items that stay on the device: the cache and the pool."""
