"""What takes more than one call: the order of operations, DDP's calls from C++, and what must be refused.

A scenario takes a `Case`, and returns pairs of a tensor and the values that it should hold.
"""

import contextlib
import importlib
from dataclasses import replace

import torch
import torch.distributed as dist
from collectives import CAN_COALESCE, GATHER_TENSOR, LENGTH, SCATTER_TENSOR, coalesced
from torch.nn.parallel import DistributedDataParallel

try:
    AUTOGRAD = importlib.import_module("torch.distributed.nn.functional") if SCATTER_TENSOR else None
except ImportError:  # In torch 1.11 it needs RPC, which Windows lacks.
    AUTOGRAD = None
HAS_AVG = hasattr(dist.ReduceOp, "AVG")
SCENARIOS = {}


def scenario(needs=True):
    def register(function):
        if needs:
            SCENARIOS[function.__name__] = function
        return function

    return register


def start_built_call(case, part=0):
    """Start a call that no release's Gloo can make, and return its Work, an output and the right values for that."""
    outputs = [case.blank(rank + 1) for rank in range(case.size)]
    work = dist.all_gather(outputs, case.mine(part, case.rank + 1), case.group, async_op=True)
    return work, outputs[1], case.values(1, part, 2)


@scenario()
def an_async_call_returns_before_the_others_make_it(case):
    if case.rank:
        dist.recv(case.blank(), case.members[0], case.group)
    work, output, expected = start_built_call(case)
    if not case.rank:
        assert not work.is_completed()
        for member in case.members[1:]:
            dist.send(case.blank(), member, case.group)
    work.wait()
    return [(output, expected)]


@scenario()
def calls_are_waited_for_in_any_order(case):
    started = [start_built_call(case, part) for part in range(5)]
    for work, _, _ in reversed(started) if case.rank else started:
        work.wait()
        work.wait()
    return [(output, expected) for _, output, expected in started]


@scenario()
def a_barrier_ends_the_calls_before_it(case):
    _, output, expected = start_built_call(case)
    dist.barrier(case.group)
    return [(output, expected)]


@scenario(needs=SCATTER_TENSOR)
def a_barrier_ends_a_reduce_scatter(case):
    output = case.blank()
    SCATTER_TENSOR(output, case.all_my_parts(), group=case.group, async_op=True)
    dist.barrier(case.group)
    return [(output, replace(case, op="SUM").reduced(case.rank))]


@scenario()
def a_small_call_ends_after_a_large_one_before_it(case):
    large = torch.ones(1 << 22, device=case.device)
    dist.all_reduce(large, group=case.group, async_op=True)
    dist.all_reduce(case.mine(), group=case.group)
    return [(large[:: 1 << 18].clone(), [case.size] * 16)]


@scenario(needs=CAN_COALESCE)
def a_sum_of_bools_is_coalesced_with_a_sum_of_floats(case):
    cases = [replace(case, dtype=dtype, op="SUM") for dtype in ("bool", "float32")]
    outputs = [typed.blank() for typed in cases]
    coalesced(cases[0], [(SCATTER_TENSOR, output, typed.all_my_parts()) for output, typed in zip(outputs, cases)])
    return [(output, typed.reduced(case.rank)) for output, typed in zip(outputs, cases)]


@scenario(needs=CAN_COALESCE)
def a_large_integer_is_gathered_beside_floats(case):
    large = torch.tensor([2**40 + 1], device=case.device)
    floats, integers = case.blank(case.size * LENGTH), large.new_zeros(case.size)
    coalesced(case, [(GATHER_TENSOR, floats, case.mine()), (GATHER_TENSOR, integers, large)])
    return [(floats, case.gathered()), (integers - 2**40, [1] * case.size)]


@scenario(needs=hasattr(AUTOGRAD, "_all_gather_base"))
def an_all_gather_into_a_tensor_has_a_gradient(case):
    own = case.mine().requires_grad_()
    gathered = AUTOGRAD._all_gather_base(case.blank(case.size * LENGTH), own, case.group)
    gathered.backward(case.all_my_parts())
    return [(own.grad, replace(case, op="SUM").reduced(case.rank))]


@scenario()
def a_call_reads_what_an_unfinished_one_writes(case):
    _, output, gathered = start_built_call(case)
    dist.all_reduce(output, group=case.group)
    return [(output, [each * case.size for each in gathered])]


@scenario()
def a_built_call_reads_what_one_of_gloos_writes(case):
    tensor, output = case.mine(), case.blank()
    work = dist.all_reduce(tensor, group=case.group, async_op=True)
    dist.all_to_all([output, *(case.blank() for _ in case.members[1:])], [tensor] * case.size, group=case.group)
    work.wait()
    return [(output, replace(case, op="SUM").reduced())]


@scenario()
def an_all_to_all_is_even_on_one_rank_only(case):
    def length(sender, receiver):
        return 2 if sender and receiver else 1

    outputs = [case.blank(length(rank, case.rank)) for rank in range(case.size)]
    dist.all_to_all(outputs, [case.mine(rank, length(case.rank, rank)) for rank in range(case.size)], group=case.group)
    return [(output, case.values(rank, case.rank, len(output))) for rank, output in enumerate(outputs)]


@scenario(needs=GATHER_TENSOR)
def an_output_is_stacked_on_one_rank_only(case):
    output = case.blank(case.size * LENGTH)
    GATHER_TENSOR(output if case.rank else output.view(case.size, LENGTH), case.mine(), group=case.group)
    return [(output, case.gathered())]


@scenario()
def a_ring_of_sends_and_receives(case):
    received, before, after = case.blank(), (case.rank - 1) % case.size, (case.rank + 1) % case.size
    works = [
        dist.irecv(received, case.members[before], case.group),
        dist.isend(case.mine(), case.members[after], case.group),
    ]
    for work in works:
        work.wait()
    return [(received, case.values(before))]


@scenario()
def the_groups_own_methods_take_their_short_forms(case):
    group = dist.distributed_c10d._get_default_group() if case.group is dist.group.WORLD else case.group
    case = replace(case, dtype="bool", op="SUM")
    summed, sent = case.mine(), case.mine()
    group.allreduce(summed).wait()
    group.broadcast(sent, root=1).wait()
    return [(summed, case.reduced()), (sent, case.values(1))]


@scenario(needs=HAS_AVG)
def a_mean_of_halves_does_not_overflow(case):
    tensor = replace(case, dtype="float16").tensor([60000])
    dist.all_reduce(tensor, dist.ReduceOp.AVG, case.group)
    return [(tensor, [60000])]


@scenario(needs=HAS_AVG)
def a_mean_of_large_integers_is_exact(case):
    tensor = torch.tensor([2**60 + 3 + case.rank], device=case.device)
    dist.all_reduce(tensor, dist.ReduceOp.AVG, case.group)
    return [(tensor - 2**60, [3 + (case.size - 1) // 2])]


@scenario(needs=HAS_AVG)
def a_mean_of_a_loss_that_requires_grad(case):
    loss = case.mine().requires_grad_() * 1
    dist.all_reduce(loss, dist.ReduceOp.AVG, case.group)
    return [(loss, replace(case, op="AVG").reduced())]


@scenario(needs=HAS_AVG)
def a_mean_made_in_inference_mode(case):
    with torch.inference_mode():
        tensor = replace(case, dtype="float16").mine()
        work = dist.all_reduce(tensor, dist.ReduceOp.AVG, case.group, async_op=True)
    work.get_future().wait()
    return [(tensor, replace(case, op="AVG").reduced())]


@scenario(needs=hasattr(torch, "float8_e4m3fn"))
def a_broadcast_of_float8(case):
    tensor = replace(case, dtype="float8_e4m3fn").mine()
    dist.broadcast(tensor, case.members[1], case.group)
    return [(tensor.float(), case.values(1))]


@contextlib.contextmanager
def refused(reason):
    try:
        yield
    except RuntimeError as error:
        assert "ddpdoctor can't supply" in str(error) and reason in str(error), error
    else:
        raise AssertionError("it was not refused")


@scenario(needs=HAS_AVG)
def a_mean_of_bools_is_refused(case):
    tensor = replace(case, dtype="bool").mine()
    with refused("bools have no average"):
        dist.all_reduce(tensor, dist.ReduceOp.AVG, case.group)
    return [(tensor, replace(case, dtype="bool").values(case.rank))]


@scenario()
def too_few_inputs_are_refused(case):
    output = case.blank()
    with refused("an input and an output for each rank"):
        dist.all_to_all([output], [case.mine()], group=case.group)
    return [(output, [1] * LENGTH)]


class Scale(torch.nn.Module):
    """A model whose gradient is its input."""

    def __init__(self, case, has_spare=False):
        super().__init__()
        self.weight = torch.nn.Parameter(case.mine())
        self.spare = torch.nn.Parameter(case.mine()) if has_spare else None

    def forward(self, batch):
        return (self.weight * batch).float().sum()


def in_ddp(case, model, **options):
    devices = None if case.device == "cpu" else [case.device]
    group = None if case.group is dist.group.WORLD else case.group
    return DistributedDataParallel(model, device_ids=devices, process_group=group, **options)


def two_steps(case, ddp):
    """The second step has rebuilt buckets."""
    for part in (1, 2):
        ddp.module.weight.grad = None
        ddp(case.mine(part)).backward()
    return [(ddp.module.weight, case.values(0)), (ddp.module.weight.grad, replace(case, op="AVG").reduced(2))]


@scenario()
def ddp_with_a_bool_buffer(case):
    model, bools = Scale(case), replace(case, dtype="bool")
    model.register_buffer("mask", bools.mine())
    return [*two_steps(case, in_ddp(case, model)), (model.mask, bools.values(0))]


@scenario()
def ddp_in_bfloat16(case):
    case = replace(case, dtype="bfloat16")
    return two_steps(case, in_ddp(case, Scale(case)))


@scenario()
def ddp_in_bfloat16_with_an_unused_parameter(case):
    case = replace(case, dtype="bfloat16")
    return two_steps(case, in_ddp(case, Scale(case, has_spare=True), find_unused_parameters=True))


@scenario(needs=hasattr(DistributedDataParallel, "register_comm_hook"))
def ddp_with_a_hook_that_averages(case):
    def average(_, bucket):
        work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, case.group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    case = replace(case, dtype="bfloat16")
    ddp = in_ddp(case, Scale(case))
    ddp.register_comm_hook(None, average)
    return two_steps(case, ddp)


@scenario()
def ddp_with_sparse_gradients(case):
    ddp = in_ddp(case, torch.nn.Embedding(case.size, 1, sparse=True).to(case.device))
    ddp(torch.tensor([case.rank], device=case.device)).sum().backward()
    return [(ddp.module.weight.grad.to_dense(), [1 / case.size] * case.size)]


@scenario()
def ddp_with_uneven_inputs(case):
    ddp = in_ddp(case, Scale(case))
    with ddp.join():
        for part in range(1 if case.rank else 2):
            ddp.module.weight.grad = None
            ddp(case.mine(part)).backward()
    expected = replace(case, op="AVG").reduced() if case.rank else [each / case.size for each in case.values(0, 1)]
    return [(ddp.module.weight.grad, expected)]
