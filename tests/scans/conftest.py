import pytest

from monai_gpu.engine.single import gain


@pytest.fixture(params=["fused", "too small to fuse"])
def any_size(request, monkeypatch):
    """Takes small files each of the two ways through `Compose`."""
    monkeypatch.setattr(gain, "START", -100 if request.param == "fused" else 100)
