"""Time a peer's call with the same method as `benches::measure_repeatedly`."""

import statistics
import time
from collections.abc import Callable

MIN_RUNS, TIMED_SECONDS = 3, 0.4


def measure_median_ms(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < MIN_RUNS or sum(times) < TIMED_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
