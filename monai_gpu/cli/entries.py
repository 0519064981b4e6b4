"""The entries of a bundle's config, and what refers to what. Nothing here runs the config's code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from monai.bundle import ConfigParser
from monai.bundle.reference_resolver import ReferenceResolver

_REFERENCE = re.compile(r"@(\w+(?:::\w+)*)")


def monai_class(node: Any) -> str | None:
    """The name of a component's class, if that is MONAI's: a short `_target_` is looked up there."""
    module, _, name = str(node.get("_target_", "") if isinstance(node, dict) else "").rpartition(".")
    return name if name and module.partition(".")[0] in ("", "monai") else None


def is_within(name: str, outer: str) -> bool:
    return f"{name}::".startswith(f"{outer}::")


class Entries:
    """A config's entries by their ids, such as "train::dataloader", with macros not yet expanded.

    Attributes:
        all: every entry at any depth, the outer ones first.
        components: those with a `_target_`.
    """

    def __init__(self, parser: ConfigParser) -> None:
        self.all: dict[str, Any] = dict(_walk(parser.get(), ()))
        self.components = {
            name: node for name, node in self.all.items() if isinstance(node, dict) and "_target_" in node
        }

    def references(self, name: str) -> list[str]:
        """The ids that the text at `name` refers to or, as a macro, copies."""
        if not isinstance(text := self.all.get(name), str) or not text.startswith(("$", "@", "%")):
            return []
        text = ReferenceResolver.normalize_id(ConfigParser.resolve_relative_ids(name, text))
        return _REFERENCE.findall(text) if text.startswith("$") else [text[1:]]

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
            return source == name or (is_within(name, source) and not is_built)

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
                node = self.all.get(one)
                keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
                inner = [*(f"{one}::{key}" for key in keys), *self.references(one)]
                todo += [other for other in dict.fromkeys(inner) if other not in todo]
        return found


def _walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield "::".join((*path, str(key))), child
            yield from _walk(child, (*path, str(key)))
