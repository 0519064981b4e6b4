import pytest

from monai_gpu.engine.single import gain


@pytest.fixture(autouse=True)
def fused_however_small(monkeypatch):
    monkeypatch.setattr(gain, "START", -100)
