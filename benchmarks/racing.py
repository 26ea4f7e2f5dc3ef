"""Measure the time and peak memory of several functions in turns, so that a noisy machine slows them alike."""

import ctypes
import gc
import re
import time
from pathlib import Path
from statistics import median

import torch

_TURN = 0.1  # seconds for which a quick function is repeated


def seconds(function, device):
    torch.get_device_module(device).synchronize(device)
    start = time.perf_counter()
    function()
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - start


def with_peak(function, device):
    """Return the function's result, and the peak MiB that it added to the device or to a Linux process's memory."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return function(), (torch.cuda.max_memory_allocated(device) - before) / 2**20
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak()
    return function(), _peak() - before


def _peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def race(runners, device, check=None, *, duration=5.0, rounds=3):
    """Return each runner's median seconds, median time relative to the first runner in a round, and peak MiB.

    The first round warms up and measures memory. `check` gets its results by name, and raises if they disagree.
    """
    results, peaks = {}, {}
    for name, run in runners.items():
        results[name], peaks[name] = with_peak(run, device)
    if check:
        check(results)
    del results
    times, end = [], time.perf_counter() + duration
    while len(times) < rounds or time.perf_counter() < end:
        times.append([_turn(run, device) for run in runners.values()])
    return {
        name: {
            "seconds": median(row[column] for row in times),
            "ratio": median(row[column] / row[0] for row in times),
            "MiB": peaks[name],
        }
        for column, name in enumerate(runners)
    }


def _turn(run, device):
    taken = []
    while sum(taken) < _TURN:
        taken.append(seconds(run, device))
    return median(taken)
