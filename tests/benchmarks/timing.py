"""Timing contenders against each other, and printing the result."""

import math
import os
import statistics
import time


def medians(contenders, seconds, rounds=7, *, settle=True):
    """Each function's median time in seconds, over rounds that call all of them in turn.

    Interleaving spreads the machine's drift evenly. To ``settle``, each turn starts with an untimed
    call, which pays for the caches and the heap that the contender before it left behind.
    """
    for function in contenders.values():
        function()
    times = {name: [] for name in contenders}
    end, done = time.perf_counter() + seconds, 0
    while done < rounds or time.perf_counter() < end:
        for name, function in contenders.items():
            if settle:
                function()
            times[name].append(duration(function))
        done += 1
    return {name: statistics.median(each) for name, each in times.items()}


def duration(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def geometric_mean(values):
    return math.exp(statistics.fmean(map(math.log, values)))


def processor():
    import cpuinfo

    return f"{cpuinfo.get_cpu_info()['brand_raw']}, {os.cpu_count()} cores"


def table(title, header, rows):
    """Print a Markdown table as its rows arrive."""
    print(f"\n{title}\n")
    for cells in (header, ["---"] * len(header)):
        print("|", " | ".join(cells), "|")
    for row in rows:
        cells = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row]
        print("|", " | ".join(cells), "|", flush=True)
