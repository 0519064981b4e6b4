import pytest

from monai_gpu.engine.mixing import edits


@pytest.fixture(params=["as on the CPU", "as on a GPU"])
def route(request, monkeypatch):
    """Mixing goes row by row on the CPU, and by whole batches elsewhere. Both can run on the CPU."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(edits, "works_by_row", lambda batch: False)
