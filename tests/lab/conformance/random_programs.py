"""Runs seeded random programs of collectives on three real ranks, and compares each tensor with a plain computation.

A program has up to three calls, and a call may take the tensor that the one before it used. Each tensor has a random
layout on each rank. All ranks draw the same random numbers, so each rank can compute the values of every rank.
Each rank writes what it found to RANK.json, as under run_ranks.py.
"""

import argparse
import ctypes
import datetime
import faulthandler
import functools
import json
import multiprocessing
import pathlib
import random
import sys
import warnings

import torch
import torch.distributed as dist
from collectives import CAN_COALESCE, FACTOR, GATHER_TENSOR, HAS_FUNCTIONAL, SCATTER_TENSOR, ops_for

SIZE = 3
RANKS = range(SIZE)
DTYPES = ("float32", "float64", "float16", "bfloat16", "uint8", "int8", "int32", "int64", "bool", "complex64")
TOLERANCE = {"bfloat16": 2**-7, "float16": 2**-10}
LAYOUTS = {
    "contiguous": lambda blank, rows, columns: blank(rows, columns),
    "with an offset": lambda blank, rows, columns: blank(rows + 1, columns)[1:],
    "transposed": lambda blank, rows, columns: blank(columns, rows).t(),
    "a slice of columns": lambda blank, rows, columns: blank(rows, columns + 2)[:, 1 : columns + 1],
    "every other element": lambda blank, rows, columns: blank(rows, columns, 2)[:, :, 0],
}
ENDINGS = ("blocking", "wait for all", "wait for the last", "barrier")
TIMEOUT = datetime.timedelta(seconds=120)
CALLS = []


class Buffer:
    """This rank's tensor, with the values that the same tensor should hold on each rank."""

    def __init__(self, program, dtype, values):
        self.dtype, self.values = dtype, values
        self.layouts = [program.random.choice(program.layouts) for _ in RANKS]
        self.tensor = self._in_its_layout(self._allocate)
        self.tensor.copy_(self._narrowed(values[dist.get_rank()]))
        program.buffers.append(self)

    def _narrowed(self, values):
        return values if self.dtype == "complex64" else values.real.to(getattr(torch, self.dtype))

    def _allocate(self, *shape):
        self.memory = torch.ones(shape).to(getattr(torch, self.dtype))
        return self.memory

    def _in_its_layout(self, blank):
        return LAYOUTS[self.layouts[dist.get_rank()]](blank, *self.values[0].shape)

    def has_small_integers(self):
        """Whether every dtype holds the product of the ranks' values exactly."""
        numbers = torch.view_as_real(torch.stack(self.values))
        return bool(((numbers == numbers.round()) & (numbers.abs() <= 5)).all())

    def verify(self):
        """Compare all of the memory, since a call must not write between the tensor's elements."""
        expected = torch.ones(self.memory.shape, dtype=torch.complex128)
        self._in_its_layout(lambda *shape: expected).copy_(self.values[dist.get_rank()])
        found = self.memory if self.dtype == "complex64" else self.memory.double()
        if self.dtype == "bool":  # Its bytes, since a sum can leave a 2 there.
            stored = ctypes.string_at(self.memory.data_ptr(), self.memory.numel())
            found = torch.tensor(list(stored)).view(self.memory.shape).double()
        error = (found.to(torch.complex128) - expected).abs()
        is_near = error <= TOLERANCE.get(self.dtype, 2**-20) * expected.abs()
        assert is_near.all(), f"WRONG in {self.layouts}: {found.tolist()}, not {expected.tolist()}"


class Program:
    """The random choices of one program, and its tensors."""

    def __init__(self, seed):
        self.random, self.buffers, self.trace = random.Random(seed), [], []
        self.layouts = self.random.choice([["contiguous"], list(LAYOUTS)])
        self.ending = self.random.choice(ENDINGS)
        self.how = {"async_op": self.ending != "blocking"}

    def new(self, dtype=None, shape=None):
        """A buffer of small integers. By default each rank can have an equal part of its rows."""
        dtype = dtype or self.random.choice(DTYPES)
        shape = shape or (SIZE * self.random.choice([1, 2]), self.random.choice([1, 2, 3]))
        numbers = {"bool": [0, 1], "uint8": [0, 1, 2, 3], "complex64": [1 + 2j, -2 + 1j, 3j]}.get(dtype, [-2, -1, 1, 3])
        drawn = [self.random.choices(numbers, k=shape[0] * shape[1]) for _ in RANKS]
        return Buffer(self, dtype, [torch.tensor(row, dtype=torch.complex128).view(shape) for row in drawn])

    def like(self, buffer):
        return self.new(buffer.dtype, buffer.values[0].shape)

    def output(self, dtype, values):
        """A buffer that a call is about to fill with these values."""
        buffer = self.new(dtype, values[0].shape)
        buffer.values = values
        return buffer

    def op(self, *buffers, but=""):
        """The name of a reduce operation that NCCL takes for all these buffers."""
        names = set.intersection(*(ops_of(buffer.dtype) for buffer in buffers)) - {but}
        self.trace.append(self.random.choice(sorted(names)))
        return self.trace[-1]

    def run(self):
        works, buffer = [], self.new()
        for _ in range(self.random.choice([1, 2, 3])):
            can_go_on = buffer.has_small_integers() and len(buffer.tensor) % SIZE == 0
            buffer = buffer if can_go_on and self.random.random() < 0.7 else self.new()
            function = self.random.choice(CALLS)
            self.trace.append(f"{function.__name__} {buffer.dtype}")
            work, output = function(self, buffer)
            works.append(work)
            buffer = self.random.choice([buffer, output])
        if self.ending == "barrier":
            dist.barrier()
        elif self.ending == "wait for the last":
            works = [work for work in works if work is not None][-1:]
        for work in works if self.ending.startswith("wait") else ():
            if work is not None:
                work.wait()
        for buffer in self.buffers:
            buffer.verify()


def ops_of(dtype):
    return set(ops_for("float32")) - {"MIN", "MAX", "PRODUCT"} if dtype == "complex64" else set(ops_for(dtype))


def torchs(op):
    return dist._make_nccl_premul_sum(FACTOR) if op == "PREMUL_SUM" else getattr(dist.ReduceOp, op)


def reduced(buffer, op):
    if op in ("MIN", "MAX") or (op, buffer.dtype) == ("SUM", "bool"):
        combine = torch.min if op == "MIN" else torch.max
        return functools.reduce(combine, [values.real for values in buffer.values]).to(torch.complex128)
    total = functools.reduce(torch.mul if op == "PRODUCT" else torch.add, buffer.values)
    if op == "AVG" and "int" in buffer.dtype:
        return (total.real / SIZE).trunc().to(torch.complex128)
    return total * {"AVG": 1 / SIZE, "PREMUL_SUM": FACTOR}.get(op, 1)


def exchanged(buffer):
    return [torch.cat([values.chunk(SIZE)[rank] for values in buffer.values]) for rank in RANKS]


def tensors(buffers):
    return [buffer.tensor for buffer in buffers]


def call(needs=True):
    """Register a call. It takes the program and a buffer, and returns its Work and a buffer that it writes."""

    def register(function):
        if needs:
            CALLS.append(function)
        return function

    return register


@call()
def broadcast(program, buffer):
    root = program.random.choice(RANKS)
    buffer.values = [buffer.values[root]] * SIZE
    return dist.broadcast(buffer.tensor, root, **program.how), buffer


@call()
def all_reduce(program, buffer):
    op = program.op(buffer)
    buffer.values = [reduced(buffer, op)] * SIZE
    return dist.all_reduce(buffer.tensor, torchs(op), **program.how), buffer


@call()
def reduce(program, buffer):
    op, root = program.op(buffer), program.random.choice(RANKS)
    buffer.values = [reduced(buffer, op) if rank == root else buffer.values[rank] for rank in RANKS]
    return dist.reduce(buffer.tensor, root, torchs(op), **program.how), buffer


@call()
def all_gather(program, buffer):
    outputs = [program.output(buffer.dtype, [values] * SIZE) for values in buffer.values]
    return dist.all_gather(tensors(outputs), buffer.tensor, **program.how), outputs[1]


@call(needs=GATHER_TENSOR)
def all_gather_into_tensor(program, buffer):
    output = program.output(buffer.dtype, [torch.cat(buffer.values)] * SIZE)
    return GATHER_TENSOR(output.tensor, buffer.tensor, **program.how), output


@call()
def gather(program, buffer):
    root, outputs = program.random.choice(RANKS), [program.like(buffer) for _ in RANKS]
    for output, values in zip(outputs, buffer.values):
        output.values[root] = values
    given = tensors(outputs) if dist.get_rank() == root else None
    return dist.gather(buffer.tensor, given, root, **program.how), outputs[1]


@call(needs=hasattr(dist, "gather_single"))
def gather_single(program, buffer):
    root = program.random.choice(RANKS)
    output = program.new(buffer.dtype, torch.cat(buffer.values).shape)
    output.values[root] = torch.cat(buffer.values)
    return dist.gather_single(buffer.tensor, output.tensor, root, **program.how), output


@call()
def scatter(program, buffer):
    root = program.random.choice(RANKS)
    output = program.output(buffer.dtype, list(buffer.values[root].chunk(SIZE)))
    given = list(buffer.tensor.chunk(SIZE)) if dist.get_rank() == root else None
    return dist.scatter(output.tensor, given, root, **program.how), output


@call()
def reduce_scatter(program, buffer):
    op = program.op(buffer)
    output = program.output(buffer.dtype, list(reduced(buffer, op).chunk(SIZE)))
    return dist.reduce_scatter(output.tensor, list(buffer.tensor.chunk(SIZE)), torchs(op), **program.how), output


@call(needs=SCATTER_TENSOR)
def reduce_scatter_tensor(program, buffer):
    op = program.op(buffer)
    output = program.output(buffer.dtype, list(reduced(buffer, op).chunk(SIZE)))
    return SCATTER_TENSOR(output.tensor, buffer.tensor, torchs(op), **program.how), output


@call()
def all_to_all(program, buffer):
    output = program.output(buffer.dtype, exchanged(buffer))
    return dist.all_to_all(list(output.tensor.chunk(SIZE)), list(buffer.tensor.chunk(SIZE)), **program.how), output


@call()
def all_to_all_single(program, buffer):
    output = program.output(buffer.dtype, exchanged(buffer))
    return dist.all_to_all_single(output.tensor, buffer.tensor, **program.how), output


@call()
def send_to_the_next_rank(program, buffer):
    rank, output = dist.get_rank(), program.output(buffer.dtype, [buffer.values[rank - 1] for rank in RANKS])
    for work in [dist.irecv(output.tensor, (rank - 1) % SIZE), dist.isend(buffer.tensor, (rank + 1) % SIZE)]:
        work.wait()
    return None, output


@call()
def all_reduce_coalesced(program, buffer):
    """NCCL takes only one dtype here."""
    buffers = [buffer, program.new(buffer.dtype)]
    op = program.op(buffer)
    for member in buffers:
        member.values = [reduced(member, op)] * SIZE
    return dist.all_reduce_coalesced(tensors(buffers), torchs(op), **program.how), buffer


def in_a_manager(program, function, outputs, inputs, *op):
    with dist._coalescing_manager(async_ops=program.how["async_op"]) as manager:
        for output, given in zip(outputs, inputs):
            function(output.tensor, given.tensor, *op)
    program.trace.append(f"with {inputs[1].dtype}")
    return manager, outputs[0]


@call(needs=CAN_COALESCE)
def coalesced_all_gathers(program, buffer):
    inputs = [buffer, program.new()]
    outputs = [program.output(given.dtype, [torch.cat(given.values)] * SIZE) for given in inputs]
    return in_a_manager(program, GATHER_TENSOR, outputs, inputs)


@call(needs=CAN_COALESCE)
def coalesced_reduce_scatters(program, buffer):
    inputs = [buffer, program.new()]
    op = program.op(*inputs)
    outputs = [program.output(given.dtype, list(reduced(given, op).chunk(SIZE))) for given in inputs]
    return in_a_manager(program, SCATTER_TENSOR, outputs, inputs, torchs(op))


def functional(program, name, buffer, values, *arguments):
    """Call one of the operators that DTensor uses. They are in no order with calls that they don't depend on."""
    operators, output = torch.ops._c10d_functional, program.output(buffer.dtype, values)
    result = getattr(operators, name)(buffer.tensor, *arguments, dist.group.WORLD.group_name)
    output.tensor.copy_(operators.wait_tensor(result))
    return None, output


@call(needs=HAS_FUNCTIONAL)
def functional_reduction(program, buffer):
    op = program.op(buffer, but="PREMUL_SUM")  # They name their operation, and so can't give a factor.
    total = reduced(buffer, op)
    if program.random.random() < 0.5:
        return functional(program, "all_reduce", buffer, [total] * SIZE, op.lower())
    return functional(program, "reduce_scatter_tensor", buffer, list(total.chunk(SIZE)), op.lower(), SIZE)


@call(needs=HAS_FUNCTIONAL)
def functional_move(program, buffer):
    rows = [len(buffer.tensor) // SIZE] * SIZE
    name, values, *arguments = program.random.choice(
        [
            ("broadcast", [buffer.values[1]] * SIZE, 1),
            ("all_gather_into_tensor", [torch.cat(buffer.values)] * SIZE, SIZE),
            ("all_to_all_single", exchanged(buffer), rows, rows),
        ]
    )
    program.trace.append(name)
    return functional(program, name, buffer, values, *arguments)


def run_rank(rank, arguments):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    store = "file:///" + str(pathlib.Path("store").resolve()).replace("\\", "/").lstrip("/")
    dist.init_process_group(arguments.backend, store, TIMEOUT, world_size=SIZE, rank=rank)
    seeds, failed = range(arguments.first_seed, arguments.first_seed + arguments.programs), {}
    for seed in seeds:
        program = Program(seed)
        try:
            program.run()
        except Exception as error:
            name = f"seed {seed}: {', '.join(program.trace)}; {program.ending}"
            failed[name] = f"{type(error).__name__}: {error}"[:300]
            if not isinstance(error, AssertionError):
                break  # The ranks are no longer at the same call.
    pathlib.Path(f"{rank}.json").write_text(json.dumps({"cases": len(seeds), "failed": failed}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backend")
    parser.add_argument("programs", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
    ranks = [context.Process(target=run_rank, args=(rank, arguments)) for rank in RANKS]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
