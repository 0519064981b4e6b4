"""The long mode. It exits with 1 if any program differs."""

import argparse
import gc
import logging
import sys
import tempfile
from pathlib import Path

import torch

from tests.data.programs.running import against_monai, against_unbroken_run
from tests.data.programs.writing import write_program


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.data.programs", description=__doc__)
    parser.add_argument("start", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=100, help="how many programs to run")
    parser.add_argument("--resume", action="store_true", help="compare a resumed run with an unbroken one")
    parser.add_argument("--file", type=Path, nargs="+", help="run these programs instead")
    options = parser.parse_args()
    seeds = range(options.start, options.start + options.count)
    sources = {str(path): path.read_text() for path in options.file or ()}
    sources = sources or {f"Seed {seed}": write_program(seed, options.resume) for seed in seeds}
    compare = against_unbroken_run if options.resume else against_monai
    logging.getLogger("monai_gpu").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    gc.freeze()  # forked workers then copy fewer pages
    differing = cut = invalid = 0
    with tempfile.TemporaryDirectory() as scans:
        for done, (name, source) in enumerate(sources.items(), 1):
            verdict = compare(source, Path(scans))
            differing, cut = differing + bool(verdict.difference), cut + verdict.is_cut
            invalid += not verdict.is_valid
            if verdict.difference:
                print(f"# {name}\n{source}\n# {name} differs. {verdict.difference}\n", flush=True)
            if done % 100 == 0 or done == len(sources):
                print(
                    f"# {done} programs: {invalid} fail with MONAI, {cut} were cut, and {differing} differ.", flush=True
                )
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
