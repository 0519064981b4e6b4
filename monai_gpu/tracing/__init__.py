"""What a lowering works with: the traced group, draws, metadata, history and the registry."""
