"""Clocks and memory gauges that the benchmarks share."""

import platform
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import psutil
import torch

from interp_icl.engine.borrowing import faster_forwards, fused_forwards, replaced
from interp_icl.models import kernels


def our_kernels(model: Any, training: bool = False) -> AbstractContextManager[None]:
    """Give a baseline the package's matrix product, norms and GELU, so that no ratio rests on those."""
    modules = list(getattr(model, "original_model", model).modules())
    return replaced(faster_forwards(modules, training=True) if training else fused_forwards(modules))


def seconds(job: Callable[[], Any], repeats: int = 1) -> float:
    """The best of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_gb(job: Callable[[], Any]) -> float:
    """How far the process's resident memory rises above its present level while the job runs."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(process.memory_info().rss)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        job()
    finally:
        done.set()
        thread.join()
    return (max(samples) - samples[0]) / 1e9


def gauged(job: Callable[[], Any]) -> tuple[float, float, float]:
    """Its seconds, its peak GB, and the FLOPs of the weight products in the package's kernels."""
    flops, took, product = [0], [], kernels._product

    def counting(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def counted(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
            flops[0] += 2 * x.numel() * len(weight)
            return kernel(x, weight, *rest)

        return counted

    functional = SimpleNamespace(linear=counting(kernels.F.linear), gelu=kernels.F.gelu)
    with mock.patch.multiple(kernels, _product=counting(product), F=functional):
        peak = peak_gb(lambda: took.append(seconds(job)))
    return took[0], peak, flops[0]


def flop_rates() -> tuple[float, float]:
    """Float32 FLOP/s of a large product: with PyTorch's default kernel, and with the fastest known."""
    x, weight = torch.randn(1024, 768), torch.randn(3072, 768)
    default, ours = (
        2 * x.numel() * len(weight) / seconds(lambda kernel=kernel: kernel(x, weight), 30)
        for kernel in (torch.nn.functional.linear, kernels.frozen_linear)
    )
    return default, max(default, ours)


def machine() -> str:
    """The hardware and versions, to print above a table."""
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
