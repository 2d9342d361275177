"""Advice on naming the GPU of a process group, which `torch.cuda.set_device` no longer does from torch 2.15."""

from __future__ import annotations

from ddpdoctor import Case, Step

FIRST_TORCH_WITH_NCCL2 = (2, 15)
INIT_WITH_DEVICE_ID = 'dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))'


def device_id_steps(case: Case) -> tuple[Step, ...]:
    """Return the step that follows a `set_device`, unless torch is known to be too old to need it."""
    if (case.release("torch") or FIRST_TORCH_WITH_NCCL2) < FIRST_TORCH_WITH_NCCL2:
        return ()
    return (Step("From torch 2.15, then give the process group that GPU too:", code=(INIT_WITH_DEVICE_ID,)),)
