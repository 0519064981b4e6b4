"""Ops, the planner and the executor. Nothing here knows MONAI."""
