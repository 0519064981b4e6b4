"""A backend refuses an opcode, padding or sampler that it has no code for: guessing would give a wrong sample."""

from __future__ import annotations


def unknown(kind: str, value: object, backend: str) -> NotImplementedError:
    return NotImplementedError(f"monai_gpu's {backend} cannot run the unknown {kind} {value!r}.")
