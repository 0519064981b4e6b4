"""The hardware and the versions that figures were measured with."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

import monai_gpu
from monai_gpu.bench.peers import PEERS
from monai_gpu.checks.machine import describe_device, versions


def describe(device: torch.device) -> dict[str, str]:
    found = {
        "cpu": f"{_processor()}, {cores()} cores, {_memory()}, {platform.system()}",
        "device": describe_device(device),
        "versions": f"monai_gpu {monai_gpu.__version__}, {versions()}",
    }
    problems = {peer: peer.problem() for peer in PEERS if peer.distribution != "torch"}
    if usable := [f"{peer.name} {_version(peer.distribution)}".strip() for peer in problems if not problems[peer]]:
        found["peers"] = ", ".join(usable)
    if missing := [f"{peer.name} ({problem})" for peer, problem in problems.items() if problem]:
        found["left out"] = f"{', '.join(missing)}; pip install 'monai_gpu[bench]' adds them"
    return found


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _memory() -> str:
    try:
        return f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GiB"
    except (AttributeError, ValueError):
        return "unknown memory"


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # OpenCV comes under several names
        return ""
