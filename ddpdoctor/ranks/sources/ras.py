"""Asks a job's own NCCL how many collectives each rank has launched. NCCL serves that on loopback from 2.24."""

from __future__ import annotations

import contextlib
import json
import re
import socket
from dataclasses import dataclass, field
from typing import Any, Collection, Mapping, Tuple, TypeVar

from ddpdoctor.model.init_method import port_number
from ddpdoctor.model.ranks import Collective, GroupProgress
from ddpdoctor.ranks.find.discover import own_addresses
from ddpdoctor.ranks.sources.process_table import connections_of
from ddpdoctor.util.sockets import loopback_address

DEFAULT_PORT = 28028
ANSWER_SECONDS = 2
WAIT_SECONDS = ANSWER_SECONDS + 6
"""RAS waits 5 s longer than it is asked to for a peer that doesn't answer."""
MAX_ANSWER_BYTES = 64 * 1024 * 1024
# Before 2.28.7 the second command is refused, and the answer is text.
QUESTION = f"TIMEOUT {ANSWER_SECONDS}\nSET FORMAT json\nVERBOSE STATUS\n".encode()
MISMATCH = re.compile(r"#\d+-\d+ \((\w+)\) MISMATCH|ranks have different (\w+) operation counts")
LAUNCHED = re.compile(r"(?:(\d{1,9}) ranks have|has) (?:launched up to operation (\d{1,18})|not launched any)")
PROCESS = re.compile(r"managed by process (\d{1,9}) on node (\S+)")

K = TypeVar("K")
Counts = Mapping[str, int]
"""By kind of collective."""
Process = Tuple[str, int]
"""Its node's address, and its pid. Containers on two nodes often have equal pids."""


@dataclass
class RasCounts:
    """One answer."""

    by_pid: dict[int, tuple[GroupProgress, ...]] = field(default_factory=dict)
    """Of the job's ranks on this node."""
    by_rank: dict[int, tuple[GroupProgress, ...]] = field(default_factory=dict)
    """Of its ranks on other nodes, where the answer shows their global ranks."""
    dead: set[int] = field(default_factory=set)
    """The global ranks on other nodes that RAS has not reached for a minute."""
    is_incomplete: bool = False
    """Some rank did not answer."""


@dataclass
class _Mismatch:
    """What the text says of one communicator and one kind of collective."""

    usual: int | None = None
    """The most frequent count."""
    size: int = 0
    """How many ranks it has counts of."""
    named: dict[Process, int] = field(default_factory=dict)
    """The counts of the processes that differ from most."""


def ras_address(pids: Collection[int], variables: Mapping[str, str]) -> tuple[str, int] | None:
    """The loopback address on which one of these processes serves RAS, if one does."""
    port = port_number(variables.get("NCCL_RAS_ADDR", "").rpartition(":")[2]) or DEFAULT_PORT
    for connection in (each for pid in pids for each in connections_of(pid)):
        if not connection.raddr and connection.laddr.port == port and loopback_address(connection.laddr.ip):
            return connection.laddr.ip, port
    return None


def ask_ras(address: tuple[str, int], ranks: Mapping[int, int | None], world_size: int | None) -> RasCounts | None:
    """Ask once. `ranks` has the global rank of each process here. It gives None unless the answer is about those."""
    with contextlib.suppress(OSError), socket.create_connection(address, WAIT_SECONDS) as connection:
        connection.sendall(QUESTION)
        with connection.makefile("rb") as stream:
            return read_answer(stream.read(MAX_ANSWER_BYTES).decode(errors="replace"), ranks, world_size)
    return None


def read_answer(text: str, ranks: Mapping[int, int | None], world_size: int | None) -> RasCounts | None:
    """Read an answer in either form. Jobs on one node share the port, so it may be another job's."""
    addresses = own_addresses()
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        if start := re.search(r"(?m)^\{", text):
            return _from_json(json.loads(text[start.start() :])["communicators"], addresses, ranks, world_size)
        if "\nWarnings\n" in text:
            return _from_text(_mismatches(text), addresses, ranks, world_size or len(ranks))
    return None


def _from_json(
    communicators: list[Any], addresses: Collection[str], ranks: Mapping[int, int | None], world_size: int | None
) -> RasCounts | None:
    local = {(address, pid): rank for address in addresses for pid, rank in ranks.items()}
    progress: dict[Process, tuple[GroupProgress, ...]] = {}
    global_ranks: dict[Process, int] = {}
    found = RasCounts()
    for comm in communicators:
        members = {(member["host"], member["pid"]): member for member in comm["ranks"]}
        counts = {process: member["collective_counts"] for process, member in members.items()}
        for process, group in _progress(str(comm["hash"]), counts).items():
            progress[process] = (*progress.get(process, ()), group)
        has_its_global_rank = {members[process]["rank"] == local[process] for process in members.keys() & local}
        if comm["size"] == world_size and has_its_global_rank == {True}:
            global_ranks.update({process: int(member["rank"]) for process, member in members.items()})
            found.dead |= _dead_ranks(comm) - set(ranks.values())
            found.is_incomplete |= any(member["status"]["unresponsive"] for member in comm["missing_ranks"])
    found.by_pid = {pid: groups for (host, pid), groups in progress.items() if (host, pid) in local}
    found.by_rank = {rank: progress[process] for process, rank in global_ranks.items() if process not in local}
    return found if found.by_pid else None


def _dead_ranks(comm: Any) -> set[int]:
    """The ranks that RAS considers dead. If those are the majority, it is more likely this node that is cut off."""
    dead = {int(member["rank"]) for member in comm["missing_ranks"] if member["status"]["considered_dead"]}
    return dead if 2 * len(dead) <= comm["size"] else set()


def _mismatches(text: str) -> dict[str, dict[str, _Mismatch]]:
    """Read the text, by communicator and kind of collective. It has counts only where they differ."""
    found: dict[str, dict[str, _Mismatch]] = {}
    comm, count, mismatch = "", 0, _Mismatch()
    for line in text.splitlines():
        if heading := MISMATCH.search(line):
            comm = heading[1] or comm
        if heading and heading[2]:
            mismatch = found.setdefault(comm, {})[heading[2]] = _Mismatch()
        elif not line.strip():  # What follows is not about these counts.
            mismatch = _Mismatch()
        if launched := LAUNCHED.search(line):
            count = int(launched[2] or 0)
            mismatch.size += int(launched[1] or 1)
            mismatch.usual = count if mismatch.usual is None else mismatch.usual
        if process := PROCESS.search(line):
            mismatch.named[process[2], int(process[1])] = count
    return found


def _from_text(
    mismatches: Mapping[str, Mapping[str, _Mismatch]],
    addresses: Collection[str],
    pids: Collection[int],
    world_size: int,
) -> RasCounts | None:
    found = RasCounts()
    for comm, by_kind in mismatches.items():
        named: dict[int, dict[str, int]] = {}
        for kind, mismatch in by_kind.items():
            for (host, pid), count in mismatch.named.items():
                if host in addresses:
                    named.setdefault(pid, {})[kind] = count
        if not named:
            continue
        if named.keys().isdisjoint(pids):
            return None
        usual = {kind: mismatch.usual or 0 for kind, mismatch in by_kind.items()}
        # A process that is not named has the usual counts, or is no member.
        has_every_rank = all(mismatch.size == world_size for mismatch in by_kind.values())
        counts: dict[int | None, Counts] = {
            pid: {**usual, **named.get(pid, {})} for pid in pids if has_every_rank or pid in named
        }
        progress = _progress(comm, {**counts, None: usual})
        for pid in pids:
            found.by_pid[pid] = found.by_pid.get(pid, ()) + ((progress[pid],) if pid in progress else ())
    return found


def _progress(comm: str, counts: Mapping[K, Counts]) -> dict[K, GroupProgress]:
    """Turn the members' counts into their progress. All have launched the lowest count of each kind."""
    kinds = {kind for each in counts.values() for kind in each}
    common = {kind: min(each.get(kind, 0) for each in counts.values()) for kind in kinds}
    done, progress = sum(common.values()), {}
    for member, own in counts.items():
        beyond = [kind for kind in own if own[kind] > common[kind]]
        # With several kinds beyond, it is unknown which came first.
        calls = (Collective(done + 1, re.sub(r"(?<!^)(?=[A-Z])", "_", beyond[0]).lower()),) if len(beyond) == 1 else ()
        progress[member] = GroupProgress(comm, sum(own.values()), done + 1 if beyond else None, calls)
    return progress
