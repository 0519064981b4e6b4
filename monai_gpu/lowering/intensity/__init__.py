"""Steps that change values and leave the geometry."""
