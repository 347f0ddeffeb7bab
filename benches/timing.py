"""Clocks that are fair on a GPU whose speed swings at its power limit."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Call = Callable[[], list[Tensor]]

ROUND_US = 4000
# A launch of a graph costs microseconds, so short calls share one.
SHORT_US, MOST_CALLS = 300, 20


class Replay:
    """A call that has run before, in a CUDA graph. The current stream must not be the default one."""

    def __init__(self, call: Call) -> None:
        graph_us = self._capture(call, 1)
        if graph_us < SHORT_US:
            graph_us = self._capture(call, min(int(ROUND_US / graph_us), MOST_CALLS))
        self._replays = max(round(ROUND_US / graph_us), 1)

    def _capture(self, call: Call, calls: int) -> float:
        """Returns the microseconds of one replay."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            for _ in range(calls - 1):
                call()
            results = call()
        # Only now, as no graph may be destroyed during a capture.
        self._graph, self._calls, self.results = graph, calls, results
        # The first replay also uploads the graph.
        graph.replay()
        return _device_us(graph.replay, 1)

    def round(self) -> float:
        """Microseconds a call, over about `ROUND_US`."""
        return _device_us(self._graph.replay, self._replays) / self._calls


def race(rounds: Mapping[str, Callable[[], float]], count: int) -> dict[str, float]:
    """The mean of each one's rounds. Any fixed order would give some of them the faster clocks."""
    order, shuffler = list(rounds), random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in order}
    # The first pass only brings the GPU under load.
    for _ in range(count + 1):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(rounds[name]())
    return {name: statistics.fmean(each[1:]) for name, each in times.items()}


def eager_us(call: Call, calls: int = 200, repeats: int = 5) -> float:
    """Microseconds a call by the wall clock, with no graph: the host's cost, where that is the larger."""
    return statistics.median(wall_us(call, calls) for _ in range(repeats))


def wall_us(call: Call, calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter_ns()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter_ns() - start) / calls / 1000


def _device_us(work: Callable[[], object], count: int) -> float:
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before.record()
    for _ in range(count):
        work()
    after.record()
    after.synchronize()
    return float(before.elapsed_time(after)) * 1000 / count
