"""Undoing a chain: the walk back through its steps, and the transforms that ask for one."""
