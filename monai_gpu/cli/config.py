"""Read MONAI bundle configs, and build their parts. A config is code: reading it runs whatever it says."""

from __future__ import annotations

import copy
import inspect
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from pydoc import locate
from typing import Any
from unittest import mock

import numpy as np
import yaml
from monai.bundle import ConfigComponent, ConfigParser
from monai.bundle.reference_resolver import ReferenceResolver
from monai.bundle.utils import merge_kv
from monai.transforms import Compose
from monai.utils.misc import check_key_duplicates
from torch.utils.data import Dataset

from monai_gpu.engine.limits import check_limits
from monai_gpu.utils.errors import InputError, one_line
from monai_gpu.utils.objects import leaves

_USUAL_ID = "train::preprocessing"  # where the model zoo's bundles keep the training chain
_YAML = (".yaml", ".yml")
_SUFFIXES = (".json", *_YAML)
_MOST_VALUES = 1_000_000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class BuildError(InputError):
    """An entry cannot be built here, perhaps only for lack of its data."""


class Config:
    """Merged configs: later ones override earlier ones, and ``ID=VALUE`` pairs all of them. A folder is a bundle.

    Attributes:
        all: every entry by its id, such as "train::dataloader", the outer ones first. Macros are not expanded.
        components: the `_target_` of each entry that has one.
    """

    def __init__(self, paths: Sequence[Path], overrides: Sequence[str] = ()) -> None:
        files = list(map(_config_file, paths))
        self.name, self.parser = ", ".join(map(str, paths)), ConfigParser()
        for file in files:
            if not isinstance(content := read_file(file, file.suffix.lower() in _YAML), dict):
                raise InputError(f'{file}: a config maps ids to components, like {{"transforms": [...]}}')
            for key, value in content.items():
                self._merge(str(key), value, str(file), "; if this file changes another, name that one first")
        folder = files[0].resolve().parent
        root = folder.parent if folder.name == "configs" else folder
        if root != folder and self.parser.get("bundle_root") in (".", "./"):  # as if it were run in the bundle
            self.parser["bundle_root"] = str(root)
        for override in overrides:
            key, equals, value = override.partition("=")
            if not (key and equals):
                raise InputError(f"--set {override}: write it as ID=VALUE, for example device=cpu")
            with suppress(json.JSONDecodeError):
                value = json.loads(value)
            self._merge(key, value, f"--set {override}")
        # This lets ``_target_: scripts.MyTransform`` resolve, as it does under ``python -m monai.bundle`` there.
        sys.path += [name for name in dict.fromkeys(map(str, (Path.cwd(), root))) if name not in sys.path]
        self.all: dict[str, Any] = dict(_walk("", self.parser.get()))
        self.components = {name: target for name, node in self.all.items() if (target := target_of(node))}

    def _merge(self, key: str, value: object, where: str, hint: str = "") -> None:
        try:
            merge_kv(self.parser, key, value)
        except (LookupError, ValueError) as error:
            raise InputError(f"{where}: cannot set '{key}', as the config so far has no such place{hint}") from error

    def build(self, name: str, **variables: object) -> object:
        """The object with this id. Expressions may use the `variables`. The entries stay as they are."""
        instantiate = ConfigComponent.instantiate

        def checked(component: ConfigComponent, **arguments: object) -> object:
            if not component.is_disabled():
                _refuse_text_for_numbers(component, self.name)
            return instantiate(component, **arguments)

        try:
            with mock.patch.object(ConfigComponent, "instantiate", checked):
                return ConfigParser(copy.deepcopy(self.parser.get()), globals=variables).get_parsed_content(name)
        except InputError:
            raise
        except Exception as error:  # the config's own code can raise anything
            raise BuildError(f"{self.name}: cannot build '{name}': {one_line(error)}") from error

    def chain(self, name: str | None = None) -> Compose:
        """The chain with this id, or else the usual or the only one."""
        found = list(_chains_in("", self.parser.get()))
        hint = f"(its chains: {', '.join(found)})" if found else "(it holds no Compose)"
        if name is None and _USUAL_ID not in found and len(found) != 1:
            raise InputError(f"{self.name}: say which chain to use with --id {hint}")
        name = name or (_USUAL_ID if _USUAL_ID in found else found[0])
        if name not in self.parser:
            raise InputError(f"{self.name}: has no id '{name}' {hint}")
        chain: Any = self.build(name)
        steps = list(chain) if isinstance(chain, list | tuple) else [chain]
        for step in [*steps, *getattr(chain, "transforms", ())]:
            if not callable(step) or isinstance(step, Dataset):
                advice = "; does it lack `_target_`?" if isinstance(step, dict) else ""
                raise InputError(f"{self.name}: '{name}' holds a {type(step).__name__}, not transforms {hint}{advice}")
        try:
            check_limits(chain := chain if isinstance(chain, Compose) else Compose(steps))
        except ValueError as error:
            raise InputError(f"{self.name}: {error}") from error
        return chain

    def references(self, name: str) -> list[str]:
        """The ids that the text at `name` refers to or, as a macro, copies."""
        if not isinstance(text := self.all.get(name), str) or not text.startswith(("$", "@", "%")):
            return []
        text = ReferenceResolver.normalize_id(ConfigParser.resolve_relative_ids(name, text))
        return list(ReferenceResolver.match_refs_pattern(text)) if text.startswith("$") else [text[1:]]

    def value_of(self, name: str) -> Any:
        """A copy of the entry that means the same in any other place: its relative references are made absolute."""
        node = self.all[name]
        if isinstance(node, dict):
            return {key: self.value_of(f"{name}::{key}") for key in node}
        if isinstance(node, list):
            return [self.value_of(f"{name}::{index}") for index in range(len(node))]
        return ConfigParser.resolve_relative_ids(name, node) if self.references(name) else node

    def followed(self, name: str) -> str:
        """The id at which the references that start at `name` end."""
        seen = [ReferenceResolver.normalize_id(name)]
        while isinstance(text := self.all.get(seen[-1]), str) and text.startswith("@") and seen.count(seen[-1]) == 1:
            seen += self.references(seen[-1])
        return seen[-1]

    def readers_of(self, name: str) -> list[str]:
        """The entries that get the object at `name`, or a copy of its config, alone or with what holds it."""

        def reads(reader: str, source: str) -> bool:
            is_built = source in self.components and not self.all[reader].startswith("%")
            return source == name or (name.startswith(f"{source}::") and not is_built)

        return [one for one in self.all if any(reads(one, source) for source in self.references(one))]

    def users_of(self, name: str, *arguments: str) -> list[str]:
        """The components that have the entry `name` as one of these `arguments`."""
        return [
            one for one in self.components if any(self.followed(f"{one}::{argument}") == name for argument in arguments)
        ]

    def components_in(self, name: str, nested: bool = True) -> list[str]:
        """The components that building `name` needs. Without `nested`, not those that other components need."""
        found, todo = [], [name]
        for one in todo:
            if one in self.components:
                found.append(one)
            if nested or one not in self.components:
                inner = [*(child for child in self.all if child.rpartition("::")[0] == one), *self.references(one)]
                todo += [other for other in dict.fromkeys(inner) if other not in todo]
        return found


def target_of(node: object) -> str:
    """The `_target_` of a component. That of any other entry is empty."""
    return str(node.get("_target_", "")) if isinstance(node, dict) else ""


def _walk(name: str, node: object) -> Iterator[tuple[str, object]]:
    for _, inner, child in ReferenceResolver.iter_subconfigs(name, node) if isinstance(node, dict | list) else ():
        yield str(inner), child
        yield from _walk(str(inner), child)


def _chains_in(name: str, node: object) -> Iterator[str]:
    """The ids of the outermost `Compose` components, and of lists of components that are named like chains."""
    is_listed = isinstance(node, list) and any(isinstance(step, dict) for step in node)
    if target_of(node).rpartition(".")[2] == "Compose" or (is_listed and "transform" in name.rpartition("::")[2]):
        yield name
    elif isinstance(node, dict):
        for _, inner, child in ReferenceResolver.iter_subconfigs(name, node):
            yield from _chains_in(str(inner), child)


def _config_file(path: Path) -> Path:
    names = [f"{stem}{suffix}" for stem in ("train", "inference") for suffix in _SUFFIXES]
    usual = [folder / name for name in names for folder in (path / "configs", path) if (folder / name).is_file()]
    if usual or path.suffix.lower() in _SUFFIXES:
        return usual[0] if usual else path
    problem = "holds no configs/train.json or .yaml" if path.is_dir() else "must be a .json, .yaml or .yml file"
    raise InputError(f"{path}: {problem}; name a config, or give scans with --images")


def _refuse_text_for_numbers(component: ConfigComponent, where: str) -> None:
    """PyYAML reads `1e-1` as text. MONAI then fails without naming it, and for a rare step only hours later."""
    for argument, value in component.resolve_args().items():
        for text in _numbers_as_text(value):
            if not _may_be_text(component, argument, text):
                number = np.format_float_positional(float(text), trim="-")
                raise InputError(
                    f"{where}: {component.get_config()['_target_']} ('{component.get_id()}') gets the text {text!r} "
                    f"for `{argument}`; write {number}, without quotes (in YAML, 1e-1 is text and 1.0e-1 a number)"
                )


def _numbers_as_text(value: object) -> list[str]:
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


def read_file(path: Path, is_yaml: bool = False) -> object:
    """The content of a JSON or YAML file."""
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, -16 or -32, with or without a byte-order mark
        if not is_yaml:
            return json.loads(text, object_pairs_hook=check_key_duplicates)
        _check_yaml(yaml.compose(text, yaml.SafeLoader), {})
        return yaml.safe_load(text)
    except UnicodeDecodeError as error:
        line, kind = raw.count(b"\n", 0, error.start) + 1, "YAML" if is_yaml else "JSON"
        raise InputError(f"{path}: is not valid {kind}: line {line} is not UTF-8; save it in that encoding") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: line {error.lineno} is not valid JSON: {error.msg}") from error
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1} " if error.problem_mark else ""
        raise InputError(f"{path}: {place}is not valid YAML: {error.problem}") from error
    except RecursionError as error:
        raise InputError(f"{path}: is nested too deeply to be read") from error
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{path}: {one_line(error)}") from error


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
