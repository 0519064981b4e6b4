"""Compare many seeds with MONAI, and print each failing case after shrinking it."""

import argparse
import faulthandler
import logging
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import tests.backends.engines  # noqa: F401  # selects Triton's interpreter, which must precede its import
from tests.parity.fuzz.cases import feature_of
from tests.parity.fuzz.compare import Comparison, Refused, comparison_for


def failure_of(comparison):
    try:
        comparison.check()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def smaller_cases(case):
    for name in ("steps", "samples"):
        parts = getattr(case, name)
        if len(parts) > 3:
            yield replace(case, **{name: parts[: len(parts) // 2]})
        for index in reversed(range(len(parts) if len(parts) > 1 else 0)):
            yield replace(case, **{name: parts[:index] + parts[index + 1 :]})


def shrink(comparison, failure):
    """Drop steps and samples for as long as the same thing differs in the same way."""

    def kind(text):
        return re.sub(r"[-+\d.]+", "", ": ".join(text.split(": ")[:2]))

    for case in smaller_cases(comparison.case):
        try:
            smaller = Comparison(case, comparison.device, comparison.backend)
        except Refused:
            continue
        if (found := failure_of(smaller)) and kind(found) == kind(failure):
            return shrink(smaller, found)
    return comparison, failure


def run_seed(seed, options):
    """The seed's failure or None, and its case."""
    logging.disable(logging.CRITICAL)  # MONAI logs the data of each step that raises
    faulthandler.enable()
    faulthandler.dump_traceback_later(options.timeout, exit=True)
    comparison = comparison_for(seed, options.device, options.backend)
    if failure := failure_of(comparison):
        comparison, failure = shrink(comparison, failure)
    faulthandler.cancel_dump_traceback_later()
    return failure, str(comparison.case)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.parity.fuzz", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="the number of seeds")
    parser.add_argument("--device", help="start our chains with a copy to this device")
    parser.add_argument("--backend")
    parser.add_argument("--show", action="store_true", help="print the cases that pass too")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one seed")
    options = parser.parse_args()
    pool, failures = None, 0
    for seed in range(options.start, options.start + options.count):
        # Cases run in another process, so that a crash is reported with its seed.
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            failure, case = pool.submit(run_seed, seed, options).result()
        except BrokenProcessPool:
            pool, failure, case = None, "the process crashed or timed out", f"seed {seed}"
        failures += failure is not None
        if failure or options.show:
            print(f"{seed} ({feature_of(seed)}): {failure or 'equal'}\n    {case}", flush=True)
    print(f"{options.count - failures}/{options.count} equal")
    return int(failures > 0)
