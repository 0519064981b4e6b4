"""One sample through a chain: `Compose`."""
