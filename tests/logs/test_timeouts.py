"""Which rank the logs of a timeout show to be absent, behind or different.

The logs under hangs/ are the output of the hangs of the `attach` tests on torch 2.13, run to their timeout by
`python -m tests.lab.hang_logs`. NCCL's lines here are made up from the formats in its watchdog's source.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lab.hang_logs import FOLDER, JOBS
from tests.logs.reading import advice, explain, launcher

# For each log: the code, and whether the rank at fault is named. Where it isn't, no rank may be.
ANSWERS = {
    "barrier-spawn": ("collective-timeout", False),
    "barrier-torchrun": ("collective-mismatch", True),
    "debugger-torchrun": ("collective-timeout", True),
    "exits-spawn": ("collective-timeout", False),
    "exits-torchrun": ("collective-timeout", False),
    "file-torchrun": ("collective-timeout", True),
    "gil-asleep-torchrun": ("collective-timeout", True),
    "gil-torchrun": ("collective-timeout", True),
    "gil-wanted-torchrun": ("collective-timeout", True),
    "input-torchrun": ("collective-timeout", True),
    "late-spawn": ("uncaught-exception", False),
    "late-torchrun": ("ranks-missing", False),
    "lock-torchrun": ("collective-timeout", True),
    "monitored-torchrun": ("collective-timeout", True),
    "one-batch-less-torchrun": ("collective-mismatch", True),
    "one-batch-more-torchrun": ("collective-mismatch", True),
    "prints-torchrun": ("collective-timeout", True),
    "size-torchrun": ("collective-mismatch", True),
    "sleep-spawn": ("collective-timeout", False),
    "stopped-torchrun": ("collective-timeout", True),
    "subgroup-mismatch-torchrun": ("collective-timeout", False),
    "subgroup-torchrun": ("collective-timeout", True),
    "worker-torchrun": ("collective-timeout", True),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.log")))
def test_a_real_hang(name):
    code, names_the_rank = ANSWERS[name]
    finding = explain((FOLDER / f"{name}.log").read_bytes()).findings[0]
    assert finding.code == code
    assert finding.ranks == ((JOBS[name][1],) if names_the_rank else ())


def timed_out(*ranks, number=808, kind="ALLREDUCE", group_rank=int, prefix=True):
    work = f"WorkNCCL(SeqNum={number}, OpType={kind}, NumelIn=4, NumelOut=4, Timeout(ms)=600000)"
    return "".join(
        f"{f'[rank{rank}]:' * prefix}[E301 10:00:05.1 ProcessGroupNCCL.cpp:616] "
        f"[Rank {group_rank(rank)}] Watchdog caught collective operation timeout: {work}\n"
        for rank in ranks
    )


def ended(first, others):
    pids = "".join(f"Sending process {90 + each} closing signal SIGTERM\n" for each in range(others))
    return pids + launcher(-6, first)


@pytest.mark.parametrize(
    ("logs", "code", "ranks"),
    [
        ([timed_out(0, 1, 3)], "collective-timeout", (2,)),
        ([timed_out(1, 2, 3)], "collective-timeout", (0,)),
        ([timed_out(0, 1, 2) + ended(0, 3)], "collective-timeout", (3,)),
        ([timed_out(1) + ended(1, 1)], "collective-timeout", (0,)),
        (["world_size=4\n" + timed_out(0, 1, 3, prefix=False)], "collective-timeout", (2,)),
        ([timed_out(0, 1, 2, 3), timed_out(4, 6, 7)], "collective-timeout", (5,)),
        ([timed_out(0, 1, 2) + timed_out(3, kind="BROADCAST")], "collective-mismatch", (3,)),
        # Every rank waits, or the launcher may have ended one before it could say so.
        ([timed_out(0, 1, 2, 3) + ended(0, 3)], "collective-timeout", ()),
        ([timed_out(0, 1, 2, 3, 4, 7) + ended(0, 7)], "collective-timeout", ()),
        ([timed_out(0) + ended(0, 3)], "collective-timeout", ()),
        # The rank's output may be elsewhere.
        ([timed_out(1)], "collective-timeout", ()),
        (["world_size=8\n" + timed_out(0, 1, 3)], "collective-timeout", ()),
        ([timed_out(0), timed_out(1), timed_out(3)], "collective-timeout", ()),
        # It may have no part in their group, or the numbers are not global.
        ([timed_out(0, 2, group_rank=lambda rank: rank // 2)], "collective-timeout", ()),
        ([timed_out(0, 1, 3, prefix=False)], "collective-timeout", ()),
        ([timed_out(0, 1) + timed_out(3, number=12)], "collective-timeout", ()),
        ([timed_out(0, 1, 3, kind="RECV")], "collective-timeout", ()),
    ],
)
def test_nccls_watchdog(logs, code, ranks):
    finding = explain(*logs).findings[0]
    assert (finding.code, finding.ranks) == (code, ranks)


def test_several_silent_ranks_are_told_though_not_blamed():
    assert "Ranks 5, 6 reported no timeout" in explain(timed_out(0, 1, 2, 3, 4, 7)).findings[0].summary


def test_ranks_that_gather_and_scatter_out_of_step_get_the_advice_for_a_sharded_model():
    log = timed_out(0, 1, 2, kind="_ALLGATHER_BASE") + timed_out(3, kind="_REDUCE_SCATTER_BASE")
    assert "run the same modules" in advice(explain(log).findings[0])


def test_the_one_silent_rank_among_thousands():
    assert explain(timed_out(*(rank for rank in range(2048) if rank != 1234))).findings[0].ranks == (1234,)


@settings(max_examples=40)
@given(
    st.integers(2, 9).flatmap(
        lambda size: st.tuples(st.just(size), st.permutations(range(size)), st.integers(1, size - 1))
    )
)
def test_however_many_the_launcher_ends_before_they_report_no_waiting_rank_is_blamed(job):
    size, (absent, *waiting), reported = job
    log = timed_out(*waiting[:reported]) + ended(waiting[0], size - 1)
    assert explain(log).findings[0].ranks == ((absent,) if reported == size - 1 else ())
