"""Parse the command line and run one command."""

from __future__ import annotations

import argparse
import inspect
import io
import sys
from collections.abc import Sequence

import monai_gpu
from monai_gpu.cli import bench, check, compile, demo, overrides, preview
from monai_gpu.utils.errors import InputError

# A command is a module: its docstring is the help, `add_arguments(parser)` declares its options, and `run(args)`
# returns the exit status or raises InputError. All are imported at start-up, so they import extras only when run.
COMMANDS = {
    "demo": demo,
    "check": check,
    "overrides": overrides,
    "compile": compile,
    "bench": bench,
    "preview": preview,
}

_BAD_INPUT = 2
_INTERRUPTED = 130
_MOST_PROBLEMS = 20


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("monai-gpu", description=monai_gpu.__doc__)
    parser.add_argument("--version", action="version", version=f"monai_gpu {monai_gpu.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        text = inspect.getdoc(module) or ""
        command = commands.add_parser(
            name, help=text.partition("\n")[0], description=text, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0 for success, 1 for a failed check, 2 for bad input."""
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name need not fit the terminal's encoding
    try:
        status: int = COMMANDS[args.command].run(args)
    except InputError as error:
        problems = str(error).splitlines()
        if len(problems) > _MOST_PROBLEMS:
            problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more"]
        for problem in problems:
            print(f"error: {problem}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
