"""Why node 0 turned a node away from the roll call, as that node and as node 0 tell it."""

from __future__ import annotations

from typing import Iterator

from ddpdoctor import Case, Facts, Finding, Problem, Remedy, RollCall, Step, check, count

from ..network.launcher_env import INVALID_LAUNCHER_ENV
from ..remedies.rendezvous import move_master, unused_port

MAX_ADDRESSES_QUOTED = 4
TOKEN_FAULTS = {
    "token-differs": "DDPDOCTOR_TOKEN is not the same here and on node 0.",
    "token-only-on-node-0": "DDPDOCTOR_TOKEN is set on node 0, and not here.",
    "token-not-on-node-0": "DDPDOCTOR_TOKEN is set here, and not on node 0.",
}
AS_NODE_0_SAW_IT = {
    "another-job": "from another job, by its {}",
    "another-size": "from a job of another size",
    "another-protocol": "from another version of ddpdoctor, with protocol {}",
    "token-differs": "with another DDPDOCTOR_TOKEN",
    "token-only-on-node-0": "without the DDPDOCTOR_TOKEN that node 0 has",
    "token-not-on-node-0": "with a DDPDOCTOR_TOKEN, which node 0 lacks",
    "no-hello": "that never said who it was",
}


def _fix_another_job(case: Case) -> Iterator[Remedy]:
    """Advise a port of this job's own, and what to do if the two are meant to be one job.

    Details: `differs`, the name of the id that differs.
    """
    change = move_master(case, port=unused_port(case))
    yield Remedy("give this job a master port of its own: any free one, the same on every node.", change=change)
    yield from _fix_differing_id(case, case.details.get("differs", ""))


def _fix_differing_id(case: Case, name: str) -> Iterator[Remedy]:
    if name == "--rdzv-id":
        setting = case.flag(name) or "PET_RDZV_ID"
        yield Remedy(f"if they are meant to be one job, give every node the same {setting}: torchrun hangs otherwise.")
    elif name:
        yield Remedy(f"if they are meant to be one job, unset {name} for the doctor on every node.")


def _fix_token_mismatch(case: Case) -> Iterator[Remedy]:
    make_one = case.shell.command(case.python, "-c", "import secrets; print(secrets.token_hex(16))")
    yield Remedy(
        "set DDPDOCTOR_TOKEN to the same value on every node, or on none. "
        "Check that ssh, sudo and containers pass it on.",
        steps=(Step("To make one:", (make_one,)),),
    )
    yield Remedy("if the other side is another job, give this one a master port of its own.")


SAME_VERSION = Remedy("install the same version of ddpdoctor on every node. `ddpdoctor --version` shows it.")

PORT_HELD_BY_ANOTHER_JOB = Problem(
    code="port-held-by-another-job",
    title="Another job is at this master address and port",
    why="torch doesn't check whose store it has reached, so the ranks of the two jobs would mix, or hang.",
    remedies=_fix_another_job,
    explains=["port-in-use"],
)
TOKEN_MISMATCH = Problem(
    code="token-mismatch",
    title="The nodes don't share one token",
    why="A doctor with DDPDOCTOR_TOKEN talks only to those that prove they have the same, so the job was not checked.",
    remedies=_fix_token_mismatch,
)
DOCTOR_VERSION_MISMATCH = Problem(
    code="doctor-version-mismatch",
    title="The nodes run different versions of ddpdoctor",
    why="They speak different protocols, so the job was not checked.",
    remedies=[SAME_VERSION],
)


@check("roll-call.admission", scope="roll-call")
def this_node_was_let_in(facts: Facts) -> Iterator[Finding]:
    """Node 0 is of this node's job, and has the same token and protocol."""
    roll, job = facts[RollCall], facts.job
    if roll.refusal is None:
        return
    reason, detail = roll.refusal.reason, roll.refusal.detail
    doctor = f"The doctor at {job.master_addr}:{job.master_port}"
    if reason == "another-job":
        summary = f"{doctor} belongs to another job: its {detail or 'id'} is not this node's."
        yield PORT_HELD_BY_ANOTHER_JOB.error(summary, differs=detail)
    elif reason == "another-size":
        here = count(roll.expected, roll.seat_name)
        summary = f"{doctor} has all {detail} of its job without this node, which expects {here}."
        yield INVALID_LAUNCHER_ENV.error(summary, "If that is another job, this one needs a master port of its own.")
    elif reason in TOKEN_FAULTS:
        yield TOKEN_MISMATCH.error(TOKEN_FAULTS[reason])
    else:
        yield DOCTOR_VERSION_MISMATCH.error(f"{doctor} speaks another version of the protocol.")


def describe_turned_away(roll: RollCall) -> Iterator[str]:
    """A line for each reason for which node 0 turned connections away."""
    for reason, detail in dict.fromkeys((refusal.reason, refusal.detail) for refusal in roll.turned_away):
        alike = [refusal for refusal in roll.turned_away if (refusal.reason, refusal.detail) == (reason, detail)]
        addresses = list(dict.fromkeys(refusal.address for refusal in alike if refusal.address))[:MAX_ADDRESSES_QUOTED]
        line = f"Node 0 turned away {count(len(alike), 'connection')} {AS_NODE_0_SAW_IT[reason].format(detail)}"
        yield f"{line} ({', '.join(addresses)})." if addresses else f"{line}."


def fixes_for_turned_away(roll: RollCall, case: Case) -> Iterator[Remedy]:
    """The remedies that apply if those whom node 0 turned away are the nodes that it misses."""
    reasons = {refusal.reason: refusal.detail for refusal in roll.turned_away}
    if reasons.keys() & TOKEN_FAULTS.keys():
        yield next(_fix_token_mismatch(case))
    if "another-protocol" in reasons:
        yield SAME_VERSION
    yield from _fix_differing_id(case, reasons.get("another-job", ""))
