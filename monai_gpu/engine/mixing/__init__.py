"""Steps that read other samples of the batch."""
