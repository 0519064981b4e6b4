"""How datasets are built: where their chains are cut, and how they are seeded."""
