"""Check a bundle's loader against MONAI's, or check this machine.

With a CONFIG (a bundle's folder or its configs), or --images: whether monai_gpu.DataLoader gives MONAI's batches, both
speeds, and the change that gains most. Without: versions, each backend against the reference, the loader's ordering
under stress, and the result and speed of a typical chain. The exit status is 1 if anything differs.
"""

from __future__ import annotations

import argparse

from monai_gpu.checks import check
from monai_gpu.cli.bundle import open_source
from monai_gpu.cli.options import add_config_options, add_scan_options, path, whole_number
from monai_gpu.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_config_options(parser)
    add("--id", help="of the loader, dataset or chain (default: train::dataloader, or the only one)")
    add("--datalist", type=path, metavar="FILE", help="JSON with the items, in place of the bundle's own")
    add("--section", default="training", metavar="NAME", help="of the datalist (default: %(default)s)")
    add("--data-dir", type=path, metavar="DIR", help="where the datalist's paths start (default: its own folder)")
    add_scan_options(parser)
    add("--batch-size", type=whole_number(1), metavar="N", help="(default: the loader's, or 2)")
    add("--workers", type=whole_number(0), metavar="N", help="of both loaders (default: the loader's, or 0)")
    add("--batches", type=whole_number(1), default=4, metavar="N", help="to compare and time (default: %(default)s)")
    add("--seconds", type=whole_number(0), default=120, metavar="N", help="for timing changes (default: %(default)s)")
    add("--explain", action="store_true", help="also print where each step runs")


def run(args: argparse.Namespace) -> int:
    if args.datalist and (args.images or not args.configs):
        raise InputError("--datalist needs a CONFIG, and does not go with --images")
    if args.data_dir and not args.datalist:
        raise InputError("--data-dir needs --datalist; to change a bundle's own folder, use --set dataset_dir=DIR")
    if any((args.configs, args.id, args.set, args.images, args.labels)):
        with open_source(args) as source:
            sizes = {"batch_size": args.batch_size, "num_workers": args.workers, "batches": args.batches}
            report = check(source, device=args.device, seed=args.seed, seconds=args.seconds, **sizes)
    else:
        print("Checking this machine. The first run also compiles kernels, which takes a while.", flush=True)
        report = check(device=args.device, seed=args.seed)
    if args.explain and report.plan:
        report.add("plan", report.plan)
    print(report)
    return 0 if report.passed else 1
