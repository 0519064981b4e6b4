"""From a user's small function to ops: prove that it is pure, record what it does to an array, and translate that."""
