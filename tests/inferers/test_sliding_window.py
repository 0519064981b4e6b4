"""`SlidingWindowInferer` gives what MONAI's does with the same chain after it, and holds one layer of scores."""

import copy
import inspect
import pickle
from functools import partial

import monai.inferers
import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset, decollate_batch
from monai.engines import SupervisedEvaluator
from monai.metrics import DiceMetric

import monai_gpu
from monai_gpu import Compose, SlidingWindowInferer
from monai_gpu.inferers import stitching
from monai_gpu.inferers.postprocessing import streamable
from tests.inferers.common import (
    assert_as_monai,
    batch_of,
    compare,
    is_streamed,
    network,
    orders,
    preprocessing,
    scan,
    stock_predictions,
)

ORDERS = list(orders(mt.Compose()))
ARGMAX = mt.AsDiscreted("pred", argmax=True)
Stock = monai.inferers.SlidingWindowInferer


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("size", "mode"), [((20, 22, 40), "gaussian"), ((70, 30), "constant")])
def test_the_usual_orders_are_streamed(order, size, mode):
    before = preprocessing(len(size))
    assert is_streamed(compare(orders(before)[order], batch_of(before, scan(size)), mode=mode, sw_batch_size=4))


@pytest.mark.parametrize("padding_mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("size", [(11, 13, 40), (11, 12, 8)])
def test_an_image_may_be_smaller_than_a_window(size, padding_mode):
    before, cval = preprocessing(), 0.7 * (padding_mode == "constant")
    steps, images = orders(before)[ORDERS[0]], batch_of(before, scan(size))
    assert is_streamed(compare(steps, images, mode="gaussian", padding_mode=padding_mode, cval=cval))


def test_without_postprocessing_it_is_monais():
    images, parameters = scan()[None], inspect.signature(SlidingWindowInferer).parameters
    assert torch.equal(SlidingWindowInferer(12, 3, 0.5)(images, network), Stock(12, 3, 0.5)(images, network))
    defaults = [(name, one.default) for name, one in inspect.signature(Stock).parameters.items()]
    assert [(name, one.default) for name, one in parameters.items()] == [*defaults, ("postprocessing", None)]
    assert "no postprocessing" in SlidingWindowInferer(12).explain()


def test_what_is_held_does_not_grow_with_the_scan(monkeypatch):
    shapes, allocate = [], stitching.allocate
    monkeypatch.setattr(stitching, "allocate", lambda shape, *rest: shapes.append(shape) or allocate(shape, *rest))
    before = preprocessing()
    for length in 40, 160:
        inferer = SlidingWindowInferer(12, postprocessing=orders(before)[ORDERS[0]])
        labels = inferer(images := batch_of(before, scan((20, 22, length))), network)
        layer, result, *others = shapes
        assert (layer, result) == ((6, *images.shape[2:4], 13), labels.shape[1:])
        assert max(map(np.prod, others)) < np.prod(layer)
        shapes.clear()
        assert f"axis 2, holding 13 of {images.shape[-1]} slices" in inferer.explain()


def test_the_network_meets_monais_windows_in_as_many_calls():
    def windows(inferer):
        calls = []

        def predictor(window, indices, scale, shift):
            assert type(window) is torch.Tensor
            assert all(torch.equal(one, images[tuple(index)][0]) for one, index in zip(window, indices, strict=True))
            calls.append([[(one.start or 0, one.stop or 0) for one in index] for index in indices])
            return network(window) * scale + shift

        inferer(images, predictor, 2.0, shift=1.0, buffer_dim=0)
        return list(map(len, calls)), sorted(index for call in calls for index in call)

    images, options = torch.rand(2, 1, 20, 17, 40), {"roi_size": (12, -1, 9), "sw_batch_size": 5, "with_coord": True}
    assert windows(SlidingWindowInferer(**options, postprocessing=ARGMAX)) == windows(Stock(**options))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("tracked", [False, True])
def test_inputs_of_any_float_type(dtype, tracked):
    images = batch_of(mt.Identityd("image"), scan((7, 30))).to(dtype)  # no more than two windows meet
    assert is_streamed(compare([mt.EnsureTyped("pred")], images if tracked else images.as_tensor(), overlap=0))


def test_samples_go_back_to_their_own_grids():
    before = mt.Compose([*preprocessing().transforms, mt.ResizeWithPadOrCropd("image", (16, 16, 40))])
    steps, images = orders(before)[ORDERS[0]], batch_of(before, scan((20, 22, 40)), scan((15, 24, 25), 1))
    assert is_streamed(compare(steps, images, sw_batch_size=7))
    if not monai.__version__.startswith("1.5"):  # which takes any list for a list of batches
        preds = SlidingWindowInferer(12, postprocessing=steps)(images, network)
        assert [one["pred"].shape for one in decollate_batch({"pred": preds})] == [one.shape for one in preds]


def test_a_sample_need_not_be_collated_and_keeps_its_history():
    before = preprocessing()
    image, steps = before({"image": scan()})["image"], orders(before)[ORDERS[0]]
    for chain in steps, [mt.Lambdad("pred", lambda x: x, track_meta=False), *steps]:
        got = SlidingWindowInferer(12, postprocessing=chain)(image[None], network)
        images = batch_of(before, scan())
        assert_as_monai(got, steps, images, Stock(12)(images, network))
        assert len(image.applied_operations) == 3


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
def test_autocast_reaches_only_the_network(mode):
    torch.manual_seed(0)
    before, convolution = preprocessing(), torch.nn.Conv3d(1, 5, 3, padding=1)
    steps, images = orders(before)[ORDERS[0]], batch_of(before, scan())
    with torch.autocast("cpu", torch.bfloat16):
        assert convolution(images).dtype is torch.bfloat16
        got = SlidingWindowInferer(12, mode=mode, postprocessing=steps)(images, convolution)
        scores = Stock(12, mode=mode)(images, convolution).detach()
    assert not got.requires_grad
    assert_as_monai(got, steps, images, scores)


def test_a_network_may_return_or_overwrite_its_input():
    images = torch.rand(1, 3, 30, 12)
    untouched = images.clone()
    got = SlidingWindowInferer(12, mode="gaussian", postprocessing=ARGMAX)(images, torch.Tensor.neg_)
    assert torch.equal(images, untouched)
    assert torch.equal(got, images.argmin(1, keepdim=True).float())


def test_a_weight_map_of_ones_own():
    images, steps = batch_of(mt.Identityd("image"), scan((20, 40))), [mt.Activationsd("pred", softmax=True)]
    ours, stock = SlidingWindowInferer(12, postprocessing=steps), Stock(12)
    ours.roi_weight_map = stock.roi_weight_map = torch.rand(12, 12) + 0.1
    assert_as_monai(ours(images, network), steps, images, stock(images, network))


@pytest.mark.parametrize(("order", "streamed"), [(0, "Activationsd(pred)."), (1, "AsDiscreted(pred).")])
def test_an_oblique_scan_streams_up_to_the_inverse(order, streamed):
    before = preprocessing(diagonal=True)
    first, second = compare(orders(before)[ORDERS[order]], batch_of(before, scan(turn=0.3))).splitlines()
    assert first.endswith(streamed)
    assert "Invertd(pred) cannot be streamed: it resamples between grids that are oblique" in second


def test_the_users_own_steps_get_whole_images():
    def centred(scores):
        return scores - scores.flatten(1).mean(1).view(-1, 1, 1, 1)

    before = preprocessing()
    (softmax, invert, argmax), images = orders(before)[ORDERS[0]], batch_of(before, scan())
    own = mt.Lambdad("pred", centred, track_meta=False)
    assert "Lambdad(pred) cannot be streamed" in compare([softmax, own, invert, argmax], images)
    assert "but with Lambdad(pred)" in compare([own, invert, argmax], images)
    assert "`other` is a function" in compare([mt.Activationsd("pred", other=centred), argmax], images)
    invert = mt.Invertd("pred", before, "image", nearest_interp=False, post_func=centred)
    assert "post_func" in compare([softmax, invert, argmax], images)
    assert "All scores were held" in compare([mt.Activationsd("pred", softmax=True, dim=3), argmax], images)


def test_later_steps_meet_the_image_as_the_earlier_left_it():
    before = preprocessing()
    invert = mt.Invertd(["pred", "image"], before, "image", nearest_interp=False)
    steps = [Compose([invert, ARGMAX]), mt.MaskIntensityd("pred", mask_key="image", select_fn=lambda x: x > 0.6123)]
    assert "whole result: MaskIntensityd(pred)." in compare(steps, batch_of(before, scan()))


@pytest.mark.parametrize(
    ("outputs", "pick"),
    [
        (lambda x: (network(x), network(x)[..., ::2, ::2]), lambda d: d | {"pred": d["pred"][1]}),
        (lambda x: {"a": x * 2, "b": network(x)}, lambda d: d | {"pred": d["pred"]["b"]}),
    ],
)
def test_several_outputs(outputs, pick):
    images = torch.rand(2, 1, 24, 40)
    inferer = SlidingWindowInferer(8, overlap=0.5, postprocessing=Compose([pick, ARGMAX]))
    scores = pick({"pred": Stock(8, overlap=0.5)(images, outputs)})["pred"]
    assert_as_monai(inferer(images, outputs), [ARGMAX], images, scores)
    assert "All scores were held" in inferer.explain()


def test_an_output_of_another_size():
    explanation = compare([ARGMAX], torch.rand(1, 1, 24, 40), lambda x: network(x)[..., ::2, ::2], 8, overlap=0.5)
    assert "one of another size" in explanation


@pytest.mark.parametrize(
    "steps",
    [
        [mt.AsDiscreted(["pred", "label"], argmax=[True, False])],
        [ARGMAX, mt.KeepLargestConnectedComponentd("pred"), mt.Invertd("pred", mt.Compose(), "label")],
        [Compose([mt.Activationsd("label", softmax=True)])],
    ],
)
def test_a_step_that_needs_another_key_is_refused_at_once(steps):
    with pytest.raises(ValueError, match=r"needs the key 'label'.*only the keys 'image' and 'pred'"):
        SlidingWindowInferer(12, postprocessing=steps)


def test_keys_that_a_step_makes_or_may_lack_are_fine():
    optional = mt.AsDiscreted(["pred", "label"], argmax=True, allow_missing_keys=True)
    steps = [optional, mt.CopyItemsd("pred", names="copy"), mt.AsDiscreted("copy", threshold=1)]
    assert compare(steps, torch.rand(1, 1, 24, 40)).startswith("Streamed")
    assert streamable(steps) == 1


def test_bad_input_is_named():
    def call(steps=ARGMAX, images=None, predictor=network, roi_size=8, **options):
        images = torch.rand(1, 1, 8, 20) if images is None else images
        SlidingWindowInferer(roi_size, **options, postprocessing=steps)(images, predictor)

    with pytest.raises(RuntimeError, match=r"(?s)KeyError\('label'\).*only the keys 'image' and 'pred'"):
        call([ARGMAX, lambda sample: sample["label"]])
    with pytest.raises(ValueError, match="still has the key 'pred'"):
        call([ARGMAX, mt.DeleteItemsd("pred")])
    with pytest.raises(ValueError, match=r"has 3 axes.*image\[None\]"):
        call(roi_size=(8, 8, 8))
    with pytest.raises(ValueError, match="overlap must be"):
        call(overlap=1)
    with pytest.raises(ValueError, match="sw_batch_size must be"):
        call(sw_batch_size=0)
    classes = iter([5, 1])
    with pytest.raises(ValueError, match="another kind or shape than the first"):
        call(predictor=lambda x: network(x, next(classes)))


def test_progress_shows_a_bar(capsys):
    for progress in False, True:
        SlidingWindowInferer(8, 2, 0, progress=progress, postprocessing=ARGMAX)(torch.rand(1, 1, 8, 48), network)
        assert ("3/3" in capsys.readouterr().err) == progress


def test_from_a_file_to_a_saved_label(tmp_path):
    image = scan()
    nibabel.save(nibabel.Nifti1Image(image[0].numpy(), image.affine.numpy()), file := tmp_path / "ct.nii.gz")
    before = Compose([mt.LoadImaged("image", ensure_channel_first=True), *preprocessing().transforms])

    def steps(folder):
        save = mt.SaveImaged("pred", output_dir=tmp_path / folder, resample=False, print_log=False)
        return [*orders(before)[ORDERS[0]], mt.KeepLargestConnectedComponentd("pred"), save]

    images = batch_of(before, file)
    SlidingWindowInferer(12, postprocessing=steps("ours"))(images, network)
    stock_predictions(steps("stock"), images, Stock(12)(images, network))
    ours, stock = (nibabel.load(tmp_path / folder / "ct/ct_trans.nii.gz") for folder in ("ours", "stock"))
    assert ours.header == stock.header
    assert np.array_equal(ours.dataobj, stock.dataobj)


def test_an_evaluator_gets_label_maps_with_the_dice_of_one_hot_volumes():
    items = [{"image": scan((20, 30), seed), "label": (scan((20, 30), seed + 9) * 4).floor()} for seed in range(3)]

    def dice(inferer, after, **options):
        metric, loader = DiceMetric(include_background=False, **options), DataLoader(Dataset(items), batch_size=2)
        steps = [*after, lambda d: [metric([d["pred"]], [d["label"]]), d][1]]
        module = type("Network", (torch.nn.Module,), {"forward": staticmethod(network)})()
        SupervisedEvaluator("cpu", loader, module, inferer=inferer, postprocessing=mt.Compose(steps)).run()
        return metric.get_buffer()

    want = dice(Stock(12), [mt.AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=5)])
    assert want.shape == (3, 4)
    assert torch.allclose(dice(SlidingWindowInferer(12, postprocessing=ARGMAX), [], num_classes=5), want)


def test_it_can_be_copied_pickled_and_configured():
    after = {"_target_": "Compose", "transforms": [{"_target_": "AsDiscreted", "keys": "pred", "argmax": True}]}
    ours = {"_target_": "monai_gpu.SlidingWindowInferer", "roi_size": [8, 8], "postprocessing": after}
    parser = ConfigParser({"ours": ours, "stock": {"_target_": "SlidingWindowInferer", "roi_size": 8}})
    assert type(parser.get_parsed_content("stock")) is Stock
    inferer, images = parser.get_parsed_content("ours"), torch.rand(1, 1, 8, 20)
    assert "not been called" in inferer.explain()
    want = inferer(images, network)
    for twin in copy.deepcopy(inferer), pickle.loads(pickle.dumps(inferer)):
        assert torch.equal(twin(images, network), want)


def test_hundreds_of_classes_in_inference_mode():
    with torch.inference_mode():
        assert is_streamed(compare([ARGMAX], torch.rand(1, 1, 14, 30), partial(network, classes=300)))


@pytest.mark.parametrize("order", ORDERS)
def test_few_scores_are_finished_at_once(order, monkeypatch):
    monkeypatch.undo()
    before = preprocessing(2)
    images = batch_of(before, scan((70, 30)))
    assert f"holding {images.shape[2]} of {images.shape[2]}" in compare(orders(before)[order], images, mode="gaussian")


def test_a_network_that_gives_classes_has_them_checked():
    steps, images = [mt.AsDiscreted("pred", to_onehot=4)], torch.rand(1, 1, 14, 30)
    assert is_streamed(compare(steps, images, lambda x: (x * 4).floor()))
    with pytest.raises((ValueError, RuntimeError), match="to be 0 to 3"):
        SlidingWindowInferer(12, postprocessing=steps)(images, lambda x: (x * 5).floor())


@pytest.mark.parametrize(
    ("last", "options", "streams"),
    [
        (mt.EnsureTyped("image"), {"device": "cpu", "to_tensor": False}, True),
        (mt.OneOf([mt.RandFlipd("image", 1, 0), mt.RandRotate90d("image", 1)]), {}, True),
        (mt.RandRotated("image", 0.3, prob=1), {}, False),
        (mt.Spacingd("image", (1.1, 0.8), mode=3), {}, False),
    ],
)
def test_any_preprocessing_is_undone(last, options, streams):
    before = mt.Compose([*preprocessing(2).transforms, last]).set_random_state(0)
    invert = mt.Invertd("pred", before, "image", nearest_interp=False, **options)
    explanation = compare([invert, ARGMAX], batch_of(before, scan((30, 50))))
    assert is_streamed(explanation) == streams, explanation


def test_an_inverse_may_end_in_numpy():
    before = mt.Compose([mt.ToTensord("image"), *preprocessing(2).transforms])
    steps, images = [ARGMAX, mt.Invertd("pred", before, "image", to_tensor=False)], batch_of(before, scan((30, 50)))
    (got,) = SlidingWindowInferer(12, postprocessing=steps)(images, network)
    (want,) = stock_predictions(steps, images, Stock(12)(images, network))
    assert type(got) is type(want)
    assert np.array_equal(got, want)


def test_batches_of_our_loader():
    before = mt.Compose([*preprocessing(2).transforms, monai_gpu.CopyToDeviced("image", "cpu"), mt.Flipd("image", 1)])
    dataset = Dataset([{"image": scan((30, 50), seed)} for seed in range(2)], before)
    (batch,) = monai_gpu.DataLoader(dataset, batch_size=2)
    assert is_streamed(compare(orders(before)[ORDERS[0]], batch["image"]))


def test_the_default_device_is_only_the_networks():
    def predictor(window):
        assert torch.empty(1).is_meta
        return network(window)

    before = preprocessing(2)
    steps, images = orders(before)[ORDERS[0]], batch_of(before, scan((30, 50)))
    with torch.device("meta"):
        got = SlidingWindowInferer(12, mode="gaussian", postprocessing=steps)(images, predictor)
    assert_as_monai(got, steps, images, Stock(12, mode="gaussian")(images, network))


@pytest.mark.parametrize("classes", [1, 5])
@pytest.mark.parametrize("order", ORDERS[:4])
def test_classes_do_not_get_the_images_intensities(order, classes):
    geometry = preprocessing(2)
    before = mt.Compose([*geometry.transforms, mt.NormalizeIntensityd("image", nonzero=True)])
    images, predictor = batch_of(before, 400 * scan((30, 50))), partial(network, classes=classes)
    inferer = SlidingWindowInferer(12, postprocessing=orders(before)[order])
    got, scores = inferer(images, predictor), Stock(12)(images, predictor)
    assert is_streamed(inferer.explain())
    assert_as_monai(got, orders(geometry)[order], batch_of(geometry, 400 * scan((30, 50))), scores)


@pytest.mark.parametrize("predictor", [torch.clone, lambda x: (x > 0).float()], ids=["image", "mask"])
def test_a_prediction_that_only_its_values_tell_apart_is_inverted_as_by_compose(predictor):
    before = mt.Compose([mt.NormalizeIntensityd("image"), mt.Flipd("image", 0)])
    images, after = batch_of(before, 400 * scan((30, 50))), Compose([mt.Invertd("pred", before, "image")])
    got = SlidingWindowInferer(12, postprocessing=after)(images, predictor)[0]
    (sample,) = decollate_batch({"image": images, "pred": Stock(12)(images, predictor)})
    assert torch.allclose(got, after(sample)["pred"], atol=1e-3)
