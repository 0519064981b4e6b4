"""Steps that convert, copy or drop items."""
