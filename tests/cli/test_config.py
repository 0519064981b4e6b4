import json

import pytest
import yaml
from monai.transforms import RandFlipd

from monai_gpu.cli.config import Config
from monai_gpu.utils.errors import InputError

FLIP = {"_target_": "RandFlipd", "keys": "@key", "prob": "@prob"}
CONFIG = {"key": "névé", "prob": 0.25, "chain": {"_target_": "Compose", "transforms": [FLIP]}}
DOUBLING = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


def read_chain(paths, name=None, overrides=()):
    return Config(paths, overrides).chain(name)


def write(path, config):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["train.json", "my train.YAML"])
def test_reads_what_windows_saves(tmp_path, name, encoding):
    text = json.dumps(CONFIG, indent=2, ensure_ascii=False) if "json" in name else yaml.dump(CONFIG, allow_unicode=True)
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (flip,) = read_chain([tmp_path / name]).transforms
    assert (type(flip), flip.keys, flip.prob) == (RandFlipd, ("névé",), 0.25)


def test_merge_keys_may_override_but_duplicates_are_found(tmp_path, monkeypatch):
    monkeypatch.setenv("MONAI_FAIL_ON_DUPLICATE_CONFIG", "1")
    path = tmp_path / "train.yaml"
    path.write_text("""
        shared: {plain: &plain {keys: image, prob: 0.25}, often: &often {<<: *plain, prob: 0.75}}
        flip: &flip {<<: *often, _target_: RandFlipd}
        transforms: [*flip, {<<: [{prob: 0.25}, *flip], keys: label}]
    """)
    assert [(step.keys, step.prob) for step in read_chain([path]).transforms] == [
        (("image",), 0.75),
        (("label",), 0.25),
    ]
    path.write_text("transforms: [{_target_: RandFlip, prob: 0.5, prob: 1}]")
    with pytest.raises(InputError, match="Duplicate key: `prob`"):
        read_chain([path])


def test_later_configs_and_overrides_win(tmp_path):
    paths = [write(tmp_path / "a.json", CONFIG), write(tmp_path / "b.json", {"key": "b", "+chain#transforms": [FLIP]})]
    steps = read_chain(paths, "chain", ["prob=0.5"]).transforms
    assert [(step.keys, step.prob) for step in steps] == [(("b",), 0.5)] * 2


def test_a_chain_in_a_list_of_other_things_is_no_candidate(tmp_path):
    config = {**CONFIG, "handlers": [{"_target_": "PostProcessing", "transform": CONFIG["chain"]}]}
    assert len(read_chain([write(tmp_path / "a.json", config)]).transforms) == 1


def test_takes_a_bundles_training_chain_and_its_own_code(tmp_path):
    (tmp_path / "bundle_steps.py").write_text("class Step:\n    def __call__(self, data):\n        return data\n")
    chain = {"_target_": "Compose", "transforms": [{"_target_": "bundle_steps.Step"}]}
    config = {"validate": {"preprocessing": CONFIG["chain"]}, "train": {"preprocessing": chain}}
    (step,) = read_chain([write(tmp_path / "configs" / "train.json", config)]).transforms
    assert type(step).__name__ == "Step"


@pytest.mark.parametrize(
    ("name", "content", "chain_id", "message"),
    [
        ("c.json", b'{\n"a": 1\n"b": 2}', None, "line 3 is not valid JSON"),
        ("c.yaml", b"a: 1\n\tb: 2", None, "line 2 is not valid YAML"),
        ("c.yaml", "a: 1\nb: é".encode("cp1252"), None, "line 2 is not UTF-8"),
        ("c.yaml", b"", None, "maps ids to components"),
        ("c.yaml", b"a: 1\ntransforms: &steps [*steps]", None, "line 2 contains itself"),
        ("c.yaml", b"&all {a: {b: *all}}", None, "line 1 contains itself"),
        ("c.yaml", b"a: &a {<<: *a}", None, "line 1 contains itself"),
        pytest.param("c.yaml", DOUBLING.encode(), None, "more than 1,000,000 values", id="doubling"),
        pytest.param("c.yaml", b"[" * 600 + b"]" * 600, None, "nested too deeply", id="deep"),
        ("c.yaml", b"transforms: [{_target_: GaussianSmooth, sigma: 100000}]", None, "sigma=100000, but the limit"),
        ("c.txt", b"{}", None, "must be a .json"),
        ("c.json", CONFIG, "chian", r"no id 'chian' \(its chains: chain\)"),
        ("c.json", CONFIG, "prob", "holds a float, not transforms"),
        ("c.json", {**CONFIG, "other": CONFIG["chain"]}, None, r"--id \(its chains: chain, other\)"),
        ("c.json", {"chain": CONFIG["chain"]}, None, "cannot build 'chain'.*key"),
        ("c.json", {"transforms": [{"_target_": "RandFlop"}]}, None, "cannot build 'transforms'.*RandFlop"),
        ("c.json", {"a": {"_target_": "Compose", "transforms": [{"keys": "x"}]}}, None, "lack `_target_`"),
        ("c.json", {"a::b": 1}, None, "cannot set 'a::b'"),
    ],
)
def test_a_bad_config_gets_one_line(tmp_path, name, content, chain_id, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(InputError, match=f"{name}: .*{message}") as caught:
        read_chain([tmp_path / name], chain_id)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("step", "argument", "number"),
    [
        ("_target_: RandFlipd, keys: image, prob: 1e-1", "prob", "0.1"),
        ("_target_: RandFlipd, keys: image, prob: '0.5'", "prob", "0.5"),
        ("_target_: RandGaussianNoise, std: '@small'", "std", "0.001"),  # which fails only when it fires
        ("_target_: RandRotate, range_x: [0, 2E-1]", "range_x", "0.2"),
        ("_target_: RandAffine, scale_range: [[-1e-1, 0.1], null]", "scale_range", "-0.1"),
        ("_target_: SpatialPad, spatial_size: 8, value: 1.5e3", "value", "1500"),
    ],
)
def test_a_number_that_is_read_as_text_is_named(tmp_path, step, argument, number):
    (tmp_path / "c.yaml").write_text(f"small: 1e-3\ntransforms: [{{_target_: Flip}}, {{{step}}}]")
    name = step.split()[1].rstrip(",")
    with pytest.raises(InputError, match=rf"{name} \('transforms::1'\) .* for `{argument}`; write {number},"):
        read_chain([tmp_path / "c.yaml"])


def test_text_that_looks_like_a_number_may_be_meant(tmp_path):
    (tmp_path / "c.yaml").write_text("""
        optimizer: {_target_: torch.optim.SGD, lr: 1e-3}
        transforms:
          - {_target_: SaveImaged, keys: 1e3, output_postfix: "2"}
          - {_target_: RandFlip, prob: 1e-1, _disabled_: true}
    """)
    assert [step.keys for step in read_chain([tmp_path / "c.yaml"]).transforms] == [("1e3",)]
