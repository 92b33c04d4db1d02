"""CPU time, for tests of how work grows with its input."""

import time
import timeit


def cpu_seconds_of(function):
    """timeit turns the collector off, whose cost depends on what other tests imported."""
    return timeit.timeit(function, timer=time.process_time, number=1)
