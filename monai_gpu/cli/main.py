"""The command line: the options of each command, and the exit status.

A command is a function of the parsed `args`. Its docstring is its help. It raises `InputError`, and returns a status
if it can fail otherwise. `args.scratch` is a folder that lasts as long as the command.
"""

from __future__ import annotations

import argparse
import inspect
import io
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import monai_gpu
from monai_gpu.cli import bench, check, overrides, show
from monai_gpu.utils.devices import resolve_device
from monai_gpu.utils.errors import InputError

_BAD_INPUT = 2
_INTERRUPTED = 130
_MOST_PROBLEMS = 20
_LARGEST_SEED = 2**32 - 1


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0 for success, 1 for a failed check, 2 for bad input."""
    args = _build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name need not fit the terminal's encoding
    try:
        with tempfile.TemporaryDirectory(prefix="monai_gpu_") as scratch:
            args.scratch = Path(scratch)
            return args.run(args) or 0
    except InputError as error:
        problems = str(error).splitlines()
    except OSError as error:
        if error.filename is None:
            raise
        problems = [_file_problem(error, args)]
    except KeyboardInterrupt:
        return _INTERRUPTED
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more"]
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return _BAD_INPUT


def _file_problem(error: OSError, args: argparse.Namespace) -> str:
    file = Path(str(error.filename))
    for option in "out", "json":
        if (target := getattr(args, option, None)) and (file.is_relative_to(target) or target.is_relative_to(file)):
            return f"{file}: cannot be written ({error.strerror}); choose another --{option}"
    return f"{file}: {error.strerror}"


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("monai-gpu", description=monai_gpu.__doc__)
    parser.add_argument("--version", action="version", version=f"monai_gpu {monai_gpu.__version__}")
    commands, count = parser.add_subparsers(dest="command", required=True), _whole_number(1)

    def command(run: Callable[..., object], configs: str = "", scans: bool = False) -> Callable[..., object]:
        """With as many `configs` as `nargs` says, and the options for `scans`. Returns what adds further ones."""
        text, verbatim = inspect.getdoc(run) or "", argparse.RawDescriptionHelpFormatter
        own = commands.add_parser(run.__name__, help=text.split("\n")[0], description=text, formatter_class=verbatim)
        own.set_defaults(run=run)
        add = own.add_argument
        if configs:
            add("configs", nargs=configs, type=_path, metavar="CONFIG", help="a bundle or config: code that you trust")
            add("--set", action="append", default=[], metavar="ID=VALUE", help="override an entry; repeatable")
        if scans:
            add("--images", type=_path, metavar="DIR", help="a folder of scans or pictures, or one (default: an MRI)")
            add("--labels", type=_path, metavar="DIR", help="folder of labels that are named like the images, or one")
            add("--device", type=_device, help="such as cpu or cuda:1 (default: the chain's, else a GPU, else the CPU)")
            add("--seed", type=_whole_number(0, _LARGEST_SEED), default=0, help="(default: %(default)s)")
        return add

    add = command(show.demo, scans=True)
    add("--steps", type=count, default=60, metavar="N", help="training steps (default: %(default)s)")
    add("--workers", type=_whole_number(0), default=0, metavar="N", help="of both loaders (default: %(default)s)")
    add("--out", type=_path, default="monai_gpu_demo", metavar="DIR", help="for the PNG (default: %(default)s)")

    add = command(check.check, configs="*", scans=True)
    add("--id", help="of the loader, dataset or chain (default: train::dataloader, or the only one)")
    add("--datalist", type=_path, metavar="FILE", help="JSON with the items, in place of the bundle's own")
    add("--section", default="training", metavar="NAME", help="of the datalist (default: %(default)s)")
    add("--data-dir", type=_path, metavar="DIR", help="where the datalist's paths start (default: its own folder)")
    add("--batch-size", type=count, metavar="N", help="(default: the loader's, or 2)")
    add("--workers", type=_whole_number(0), metavar="N", help="of both loaders (default: the loader's, or 0)")
    add("--batches", type=count, default=4, metavar="N", help="to compare and time (default: %(default)s)")
    add("--seconds", type=_whole_number(0), default=120, metavar="N", help="for timing changes (default: %(default)s)")
    add("--explain", action="store_true", help="also print where each step runs")

    command(overrides.overrides, configs="+")

    add = command(bench.compile)
    add("--device", type=_device, help="such as cpu or cuda:1 (default: a GPU if there is one)")

    add = command(bench.bench)
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join([*bench.GROUPS, *bench.SECTIONS])} (default: all)")
    add("--device", type=_device, help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--json", type=_path, metavar="FILE", help="also write the figures there")
    add("--threads", type=count, action="append", metavar="N", help="repeatable (default: 1 and all)")
    add("--workers", type=count, metavar="N", help="(default: one a thread, up to 8; in `training`, all cores but 2)")
    add("--rounds", type=count, metavar="N", help="timings of each contender (default: each section's own)")
    add("--layers", type=count, default=4, metavar="N", help="of `huge` (default: %(default)s)")
    add("--small", action="store_true", help="shrink the inputs, to try the command; the figures mean little")

    add = command(show.preview, configs="*", scans=True)
    add("--id", help="of the chain (default: train::preprocessing, or the only one)")
    add("--case", metavar="NAME", help="the scan to draw, by its file name without the suffix (default: the first)")
    add("--draws", type=_whole_number(1, 64), default=4, metavar="N", help="augmented versions (default: %(default)s)")
    add("--out", type=_path, default="preview.png", metavar="FILE", help="(default: %(default)s)")
    return parser


def _whole_number(least: int, most: float = float("inf")) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be at {f'least {least}' if int(text) < least else f'most {most}'}")
        return int(text)

    return number


def _path(text: str) -> Path:
    return Path(text).expanduser()  # shells leave the tilde in --images=~/scans


def _device(text: str) -> torch.device:
    try:
        found = resolve_device(text)
    except (ValueError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if found.type == "meta":
        raise argparse.ArgumentTypeError('"meta" holds no values; name a real device')
    return found
