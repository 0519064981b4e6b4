"""Read a chain from MONAI bundle configs. A config is code: reading it runs whatever it says."""

from __future__ import annotations

import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from pydoc import locate
from typing import Any
from unittest import mock

import numpy as np
import yaml
from monai.bundle import ConfigComponent, ConfigParser
from monai.bundle.utils import merge_kv
from monai.transforms import Compose
from monai.utils.misc import check_key_duplicates
from torch.utils.data import Dataset

from monai_gpu.engine.limits import check_limits
from monai_gpu.utils.errors import InputError, one_line
from monai_gpu.utils.nested import leaves

_USUAL_ID = "train::preprocessing"  # where the model zoo's bundles keep the training chain
_SUFFIXES = (".json", ".yaml", ".yml")
_MOST_VALUES = 1_000_000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class TextNumberError(InputError):
    """A component gets text where it needs a number."""


def read_configs(paths: Sequence[Path], overrides: Sequence[str] = ()) -> ConfigParser:
    """Merge the configs, later ones overriding earlier ones, then ``ID=VALUE`` pairs. A folder is a bundle."""
    files = [_config_of(path) if path.is_dir() else path for path in paths]
    parser = ConfigParser()
    for file in files:
        _merge(parser, _read(file), str(file))
    folder = files[0].resolve().parent
    root = folder.parent if folder.name == "configs" else folder
    if folder.name == "configs" and parser.get("bundle_root") in (".", "./"):  # as if it were run in the bundle
        parser["bundle_root"] = str(root)
    for override in overrides:
        _merge(parser, _parse_override(override), f"--set {override}")
    # This lets ``_target_: scripts.MyTransform`` resolve, as it does under ``python -m monai.bundle`` in the bundle.
    sys.path += [name for name in dict.fromkeys(map(str, (Path.cwd(), root))) if name not in sys.path]
    return parser


def _config_of(bundle: Path) -> Path:
    names = [f"{stem}{suffix}" for stem in ("train", "inference") for suffix in _SUFFIXES]
    for file in (folder / name for name in names for folder in (bundle / "configs", bundle)):
        if file.is_file():
            return file
    raise InputError(f"{bundle}: holds no configs/train.json or .yaml; name a config, or give scans with --images")


def build(parser: ConfigParser, name: str, where: str) -> Any:
    instantiate = ConfigComponent.instantiate

    def checked(component: ConfigComponent, **arguments: Any) -> Any:
        if not component.is_disabled():
            _refuse_text_for_numbers(component, where)
        return instantiate(component, **arguments)

    try:
        with mock.patch.object(ConfigComponent, "instantiate", checked):
            return parser.get_parsed_content(name)
    except TextNumberError:
        raise
    except Exception as error:  # the config's own code can raise anything
        raise InputError(f"{where}: cannot build '{name}': {one_line(error)}") from error


def _refuse_text_for_numbers(component: ConfigComponent, where: str) -> None:
    """PyYAML reads `1e-1` as text. MONAI then fails without naming it, and for a rare step only hours later."""
    for argument, value in component.resolve_args().items():
        for text in _numbers_as_text(value):
            if not _may_be_text(component, argument, text):
                number = np.format_float_positional(float(text), trim="-")
                raise TextNumberError(
                    f"{where}: {component.get_config()['_target_']} ('{component.get_id()}') gets the text {text!r} "
                    f"for `{argument}`; write {number}, without quotes (in YAML, 1e-1 is text and 1.0e-1 a number)"
                )


def _numbers_as_text(value: Any) -> list[str]:
    """In `value`, or in a list of only numbers. Any other list is data."""
    parts = leaves(value) if isinstance(value, list | tuple) else [value]
    texts = [part for part in parts if isinstance(part, str) and _NUMBER.fullmatch(part)]
    return texts if len(texts) + sum(isinstance(part, Real) or part is None for part in parts) == len(parts) else []


def _may_be_text(component: ConfigComponent, argument: str, text: str) -> bool:
    """By the argument's annotation or default. Without either, only a number with an exponent is taken for a slip."""
    target = component.resolve_module_name()
    parameter = None
    with suppress(TypeError, ValueError):  # it has no signature
        parameter = inspect.signature(locate(target) if isinstance(target, str) else target).parameters.get(argument)  # type: ignore[arg-type]
    if parameter is not None and parameter.annotation is not parameter.empty:
        annotation = str(parameter.annotation)
        return "str" in annotation or not re.search("float|int|Range|Number|Real", annotation)
    if parameter is not None and isinstance(parameter.default, str | Real | tuple):
        return isinstance(parameter.default, str)
    return "e" not in text.lower()


def read_chain(paths: Sequence[Path], chain_id: str | None = None, overrides: Sequence[str] = ()) -> Compose:
    """Build the chain with this id from the configs."""
    where, parser = ", ".join(map(str, paths)), read_configs(paths, overrides)
    if chain_id is None:
        chain_id = _default_id(parser, where)
    elif chain_id not in parser:
        raise InputError(f"{where}: has no id '{chain_id}'{_id_hint(parser)}")
    chain = build(parser, chain_id, where)
    steps = chain if isinstance(chain, (list, tuple)) else [chain]
    for step in steps:
        if not callable(step) or isinstance(step, Dataset):
            raise InputError(f"{where}: '{chain_id}' holds a {type(step).__name__}, not transforms{_id_hint(parser)}")
    chain = chain if isinstance(chain, Compose) else Compose(steps)
    for index, step in enumerate(chain.transforms):
        if not callable(step):
            raise InputError(f"{where}: step {index} of '{chain_id}' is no transform; does it lack `_target_`?")
    try:
        check_limits(chain)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    return chain


def _read(path: Path) -> Mapping[str, Any]:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        hint = "; give scans with --images" if ".nii" in path.name.lower() else ""
        raise InputError(f"{path}: a config must be a .json, .yaml or .yml file{hint}")
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, -16 or -32, with or without a byte-order mark
        if suffix == ".json":
            config = json.loads(text, object_pairs_hook=check_key_duplicates)
        else:
            _check_yaml(yaml.compose(text, yaml.SafeLoader), {})
            config = yaml.safe_load(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8; save the file in that encoding") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: line {error.lineno} is not valid JSON: {error.msg}") from error
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1} " if error.problem_mark else ""
        raise InputError(f"{path}: {place}is not valid YAML: {error.problem}") from error
    except RecursionError as error:
        raise InputError(f"{path}: is nested too deeply to be read") from error
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{path}: {one_line(error)}") from error
    if not isinstance(config, dict):
        raise InputError(f'{path}: a config maps ids to components, like {{"transforms": [...]}}')
    return config


def _check_yaml(node: yaml.Node | None, sizes: dict[yaml.Node, int | None]) -> int:
    """The number of values in ``node`` once its aliases are written out, as MONAI will. That must come to an end.

    It also looks for duplicate keys, like MONAI's own loader, which cannot read merge keys.
    """
    if not isinstance(node, yaml.CollectionNode):
        return 1
    line = node.start_mark.line + 1
    if node not in sizes:
        sizes[node], children = None, node.value
        if isinstance(node, yaml.MappingNode):
            check_key_duplicates([(key.value, None) for key, _ in children if isinstance(key, yaml.ScalarNode)])
            children = [part for pair in children for part in pair]
        sizes[node] = 1 + sum([_check_yaml(child, sizes) for child in children])
    if (size := sizes[node]) is None:
        raise ValueError(f"the entry at line {line} contains itself; remove the alias (*name) inside it")
    if size > _MOST_VALUES:
        raise ValueError(f"the entry at line {line} holds more than {_MOST_VALUES:,} values, with its aliases")
    return size


def _parse_override(override: str) -> Mapping[str, Any]:
    key, equals, value = override.partition("=")
    if not (key and equals):
        raise InputError(f"--set {override}: write it as ID=VALUE, for example device=cpu")
    try:
        return {key: json.loads(value)}
    except json.JSONDecodeError:
        return {key: value}


def _merge(parser: ConfigParser, config: Mapping[str, Any], where: str) -> None:
    for key, value in config.items():
        try:
            merge_kv(parser, str(key), value)
        except (LookupError, ValueError) as error:
            hint = "" if where.startswith("--set") else "; if this file changes another, name that one first"
            raise InputError(f"{where}: cannot set '{key}', as the config so far has no such place{hint}") from error


def _chain_ids(node: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the ids of the outermost ``Compose`` components, and of lists of components that are named like chains."""
    if isinstance(node, dict):
        if str(node.get("_target_")).rpartition(".")[2] == "Compose":
            yield "::".join(path)
        else:
            for key, child in node.items():
                yield from _chain_ids(child, (*path, str(key)))
    elif isinstance(node, list) and "transform" in path[-1] and any(isinstance(step, dict) for step in node):
        yield "::".join(path)


def _default_id(parser: ConfigParser, where: str) -> str:
    ids = list(_chain_ids(parser.get()))
    if _USUAL_ID in ids:
        return _USUAL_ID
    if len(ids) != 1:
        raise InputError(f"{where}: say which chain to use with --id{_id_hint(parser)}")
    return ids[0]


def _id_hint(parser: ConfigParser) -> str:
    ids = ", ".join(_chain_ids(parser.get()))
    return f" (its chains: {ids})" if ids else " (it holds no Compose)"
