"""Reading items in threads and processes."""
