"""Options that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image

from monai_gpu.utils.devices import resolve_device
from monai_gpu.utils.errors import InputError

_LARGEST_SEED = 2**32 - 1


def whole_number(least: int, most: float = float("inf")) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be at {f'least {least}' if int(text) < least else f'most {most}'}")
        return int(text)

    return number


def path(text: str) -> Path:
    return Path(text).expanduser()  # shells leave the tilde in --images=~/scans


def device(text: str) -> torch.device:
    try:
        found = resolve_device(text)
    except (ValueError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if found.type == "meta":
        raise argparse.ArgumentTypeError('"meta" holds no values; name a real device')
    return found


def add_scan_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--images", type=path, metavar="DIR", help="a folder of scans or pictures, or one (default: an example MRI)")
    add("--labels", type=path, metavar="DIR", help="folder of labels that are named like the images, or one")
    add("--device", type=device, help="such as cpu or cuda:1 (default: the chain's own, else a GPU if there is one)")
    add("--seed", type=whole_number(0, _LARGEST_SEED), default=0, help="(default: %(default)s)")


def add_config_options(parser: argparse.ArgumentParser, required: bool = False) -> None:
    add = parser.add_argument
    text = "MONAI bundle, or a config: it is code, so you must trust it"
    add("configs", nargs="+" if required else "*", type=path, metavar="CONFIG", help=text)
    add("--set", action="append", default=[], metavar="ID=VALUE", help="override an entry of the config; repeatable")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be made a folder ({error.strerror}); choose another --out") from error


def save_picture(picture: Image.Image, file: Path) -> None:
    try:
        picture.save(file, "PNG")
    except OSError as error:
        raise InputError(f"{file}: cannot be written ({error.strerror}); choose another --out") from error
    print(f"Wrote {file}")
