"""Steps that are applied to labels and predictions."""
