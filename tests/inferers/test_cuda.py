"""The inferer on a GPU: MONAI's results, on the device that was asked for, without waiting for each window."""

import monai.inferers
import pytest
import torch

from monai_gpu import SlidingWindowInferer
from tests.inferers.common import assert_as_monai, batch_of, network, orders, preprocessing, scan

pytestmark = pytest.mark.cuda
BEFORE = preprocessing()
ORDERS = orders(BEFORE)
Stock = monai.inferers.SlidingWindowInferer


@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("order", list(ORDERS)[:5])
def test_the_gpu_is_never_waited_for(order, source):
    images, options = batch_of(BEFORE, scan((15, 14, 30))), {"roi_size": 10, "sw_batch_size": 3, "mode": "gaussian"}
    inferer = SlidingWindowInferer(**options, sw_device="cuda", device="cuda", postprocessing=ORDERS[order])
    given = images.to(source)
    inferer(given, network)  # checks the kernels, which waits
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = inferer(given, network)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert got.is_cuda
    assert_as_monai(got, ORDERS[order], images, Stock(**options)(images, network))


@pytest.mark.parametrize(
    ("options", "has_room", "place"),
    [
        ({"device": "cpu"}, True, "cuda"),
        ({"device": "cpu"}, False, "cpu"),
        ({"device": "cpu", "buffer_steps": 1}, False, "cuda"),
        ({"cpu_thresh": 100}, True, "cuda"),
    ],
)
def test_a_result_for_the_host_is_stitched_on_the_gpu_if_a_layer_fits(options, has_room, place, monkeypatch):
    if not has_room:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1 << 30))
    images, steps = batch_of(BEFORE, scan((15, 14, 30))), ORDERS["softmax, invert, argmax"]
    inferer = SlidingWindowInferer(10, 3, mode="gaussian", **options, postprocessing=steps)
    got = inferer(images.cuda(), network)
    assert got.is_cpu
    assert f"slices on {place}" in inferer.explain()
    assert_as_monai(got, steps, images, Stock(10, 3, mode="gaussian")(images, network))


@pytest.mark.parametrize("diagonal", [False, True])
def test_a_half_precision_network_under_autocast(diagonal):
    def half(window):
        assert torch.is_autocast_enabled("cuda")
        return network(window).half()

    before = preprocessing(diagonal=diagonal)
    images, steps = batch_of(before, scan((15, 14, 30), turn=0.3)), orders(before)["softmax, invert, argmax"]
    with torch.autocast("cuda", torch.float16):
        got = SlidingWindowInferer(10, 3, mode="gaussian", postprocessing=steps)(images.cuda(), half)
        scores = Stock(10, 3, mode="gaussian")(images.cuda(), half).cpu()
    assert_as_monai(got, steps, images, scores)
