"""Seeded random chains and batches, run by `BatchCompose` and by stock MONAI.

`test_random_chains.py` runs the first seeds. For more, and to have failures shrunk:

    python -m tests.parity.fuzz START COUNT [--device cuda] [--backend torch] [--show]
"""
