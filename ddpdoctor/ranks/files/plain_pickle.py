"""Loads a pickle that holds only dicts, lists, tuples and scalars. It runs nothing that the file names."""

from __future__ import annotations

import io
import pickle
import pickletools
from typing import Any, NoReturn

MAX_NESTED_TUPLES = 3


class NotPlainData(ValueError):
    """The bytes are no pickle of plain data. The message is the end of a sentence about them."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotPlainData("holds a class or a function, where a flight recorder's dump has only plain data")


def load_plain(data: bytes) -> Any:
    """The value in a pickle, or raise NotPlainData."""
    try:
        _refuse_what_costs_too_much(data)
        return _Unpickler(io.BytesIO(data)).load()
    except NotPlainData:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise NotPlainData("is a pickle that is cut short or damaged") from error


def _refuse_what_costs_too_much(data: bytes) -> None:
    """Go through the instructions first. A few bytes can ask for gigabytes, or for a key that takes years to hash."""
    depths: list[int] = []
    """For each value on the stack, how deep it nests tuples; -1 for a mark."""
    remembered: dict[int, int] = {}
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") or opcode.name == "MEMOIZE":
            index = len(remembered) if argument is None else argument
            if index > len(data):
                raise ValueError(index)
            remembered[index] = depths[-1]
        elif opcode.name.endswith("GET") or opcode.name == "DUP":
            depths.append(depths[-1] if argument is None else remembered[argument])
        else:
            taken = _take(depths, opcode.stack_before)
            depth = 1 + max(taken, default=0) if "TUPLE" in opcode.name or opcode.name == "FROZENSET" else 0
            if depth > MAX_NESTED_TUPLES or (depth > 1 and len(taken) > 16):
                raise NotPlainData("nests its data more deeply than a flight recorder's dump")
            depths += [-1 if pushed is pickletools.markobject else depth for pushed in opcode.stack_after]


def _take(depths: list[int], wanted: list[Any]) -> list[int]:
    """Pop what an instruction takes from the stack."""
    taken = []
    if pickletools.markobject in wanted:
        while (depth := depths.pop()) != -1:
            taken.append(depth)
        wanted = wanted[: wanted.index(pickletools.markobject)]
    return taken + [depths.pop() for _ in wanted]
