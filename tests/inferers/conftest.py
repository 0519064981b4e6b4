import pytest

from monai_gpu.inferers import stitching


@pytest.fixture(autouse=True)
def streams_at_any_size(monkeypatch):
    """The tests' scans are so small that they would be finished at once. `monkeypatch.undo()` brings that back."""
    monkeypatch.setattr(stitching, "_FEW_SCORES", 0)
