"""The order of a group's collectives.

NCCL runs them one after another on a stream. Gloo runs two at a time, and writes some outputs only in `wait`.
"""

from __future__ import annotations

from typing import Any, List, NamedTuple, Sequence, Tuple

from .calls import Call, torch
from .work import Work

Spans = List[Tuple[int, int]]


class Memory(NamedTuple):
    """The ranges of addresses that a call uses, and those of them that it writes."""

    used: Spans
    written: Spans

    @classmethod
    def of(cls, call: Call) -> Memory:
        return cls(_spans(call.all), _spans(call.outputs))

    def clashes_with(self, other: Memory) -> bool:
        return _overlap(self.written, other.used) or _overlap(self.used, other.written)


class Unfinished:
    """The collectives of one group that have not finished, in their order."""

    def __init__(self) -> None:
        self._memory: dict[Work, Memory] = {}

    def add(self, work: Work, memory: Memory) -> None:
        self._memory[work] = memory
        work.listed_in = self._memory

    def finish(self) -> None:
        for work in list(self._memory):
            work.wait()

    def make_way_for(self, memory: Memory) -> list[Work]:
        """Finish the collectives that clash with a new call's memory, and return those that are still running."""
        for work in list(self._memory):  # This finishes those that nobody waits for.
            if not (work.can_be_polled and work.is_completed()):
                break
        for work, other in list(self._memory.items()):
            if memory.clashes_with(other):
                work.wait()
        return list(self._memory)


def _spans(tensors: Sequence[Any]) -> Spans:
    """Where tensors lie in memory. Sparse ones and subclasses, such as the compiler's, have no such place."""
    spans = []
    for tensor in tensors:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()))
    return spans


def _overlap(spans: Spans, others: Spans) -> bool:
    for start, end in spans:
        for other_start, other_end in others:
            if start < other_end and other_start < end:
                return True
    return False
