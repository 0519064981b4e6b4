"""Check this machine, or your chain on your scans against stock MONAI.

Without a CONFIG or --images: versions, each backend against the reference, the loader's ordering under stress, and the
result and speed of a typical chain. With them: the largest difference from stock MONAI for one seed, the speed-up and
the plan. The exit status is 1 if anything differs.
"""

from __future__ import annotations

import argparse

from monai_gpu.checks import check
from monai_gpu.cli.inputs import open_cases, prepare
from monai_gpu.cli.options import add_config_options, add_scan_options, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_options(parser)
    add_scan_options(parser)
    parser.add_argument("--batch-size", type=whole_number(1), default=2, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--batches", type=whole_number(1), default=4, metavar="N", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    if any((args.configs, args.id, args.set, args.images, args.labels)):
        with open_cases(args, args.batch_size * args.batches) as cases:
            inputs = prepare(args, cases)
            sizes = {"batch_size": args.batch_size, "batches": args.batches}
            report = check(inputs.chain, inputs.items, device=args.device, seed=args.seed, **sizes)
    else:
        print("Checking this machine. The first run also compiles kernels, which takes a while.", flush=True)
        report = check(device=args.device, seed=args.seed)
    print(report)
    return 0 if report.passed else 1
