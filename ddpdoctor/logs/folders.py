"""Finds the logs and dumps in a folder by what they hold, and says which files it leaves unread."""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import Iterator

from ddpdoctor.logs.inputs import TRACEBACK, Input, Kind
from ddpdoctor.logs.unread import Unread

INSTALLED = (".git", "site-packages", "__pycache__", "node_modules")
MARKS_OF_INSTALLED = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
MAX_DATA_FILES_OPENED = 200
"""For each suffix. A data set has millions."""
SEAM_BYTES = 1 << 10
# Files that mention errors without being logs: their names. Such a file is read only if it holds a job's failure.
NOT_LOGS = {
    "source code": r"\.(?:pyi?|pyx|ipynb|(?:ba|z|c)?sh|slurm|sbatch|bat|ps1|c|cc|cpp|cuh?|h|hpp|js|rs|go|patch|diff)$"
    r"|^(?:Makefile|Dockerfile|CMakeLists\.txt|\.\w+rc)$",
    "settings": r"\.(?:ya?ml|toml|ini|cfg|lock)$|^(?:requirements|constraints)[\w-]*\.txt$",
    "a document": r"\.(?:md|rst|tex|html?|pdf)$|^(?:readme|licen[sc]e|changelog)(?:\.txt)?$",
    "data": r"\.(?:jpe?g|png|gif|webp|wav|flac|mp[34]|np[yz]|pth?|ckpt|bin|safetensors|arrow|parquet|h5|pyc|so)$"
    r"|^(?:vocab|merges|tokenizer|tokenizer_config)\.(?:json|txt|model)$",
}
# A traceback, or how a line starts that a rank, torch's C++ code, NCCL or Slurm has printed.
JOBS_FAILURE = (
    TRACEBACK + rb'|"output_type": "error"|:\d+:\d+ \[\d+\] \S+ NCCL WARN'
    rb"|(?m:^ *(?:\d+: )?(?:\[rank\d+\]:|\[?[EF]\d{3,4} \d\d:|terminate called |(?:slurmstepd|srun)\S*: error))"
)
IS_CODE = rb"\A#!|(?m:^(?:import [\w.]+(?: as \w+)?|from [\w.]+ import [\w, ]+)\r?$)"
MAY_ONLY_QUOTE = IS_CODE + rb'|```|"cell_type"'


def logs_in(folder: str, unread: list[Unread]) -> Iterator[str]:
    """Yield the files under `folder` that may be logs or dumps, and add all else to `unread`."""

    def note_error(error: OSError) -> None:
        unread.append(Unread(error.filename, f"unreadable: {error.strerror}", may_be_a_log=True))

    data_files: Counter[str] = Counter()
    for parent, folders, files in os.walk(folder, onerror=note_error):
        reasons = {name: _why_not_entered(os.path.join(parent, name, ""), folder) for name in sorted(folders)}
        folders[:] = [name for name, reason in reasons.items() if not reason]
        unread += filter(None, reasons.values())
        for path in (os.path.join(parent, name) for name in sorted(files)):
            try:
                reason = _why_not_read(path, data_files)
            except OSError as error:
                note_error(error)
                continue
            if reason:
                unread.append(reason)
            else:
                yield path


def _why_not_entered(path: str, top: str) -> Unread | None:
    folder = os.path.dirname(path)
    if os.path.basename(folder) in INSTALLED or any(os.path.exists(path + mark) for mark in MARKS_OF_INSTALLED):
        return Unread(path, "installed software, git's or a cache")
    if os.path.islink(folder):
        is_read_anyway = os.path.join(os.path.realpath(folder), "").startswith(os.path.join(os.path.realpath(top), ""))
        return Unread(path, "a link to a folder", may_be_a_log=not is_read_anyway)
    return None


def _why_not_read(path: str, data_files: Counter[str]) -> Unread | None:
    """Why a file is neither a log nor a dump. `data_files` counts, by suffix, the files that are named as data."""
    name, suffix = os.path.basename(path), os.path.splitext(path)[1]
    named_as = next((kind for kind, pattern in NOT_LOGS.items() if re.search(pattern, name, re.IGNORECASE)), "")
    data_files[suffix] += named_as == "data"
    if named_as == "data" and data_files[suffix] > MAX_DATA_FILES_OPENED:
        return Unread(path, named_as)
    if not os.path.isfile(path):
        return Unread(path, "a pipe, a device or a broken link")
    with open(path, "rb") as stream:
        file = Input(path, stream)
        if file.kind is Kind.PICKLE:
            return None if file.is_a_flight_dump else Unread(path, "data")
        if file.kind is Kind.OTHER_REPORT:
            return Unread(path, "a report of the doctor's")
        if file.kind is not Kind.LOG:
            return file.unread
        if not suffix and re.search(IS_CODE, file.head):
            named_as = "source code"
        return _unless_it_holds_a_failure(file, named_as) if named_as else None


def _unless_it_holds_a_failure(file: Input, named_as: str) -> Unread | None:
    """Pass over a text that is named as no log, unless a job's failure is in it."""
    seam = b""
    for chunk in file.chunks:
        if re.search(JOBS_FAILURE, seam + chunk):
            reason = f"{named_as} with an error in it; name the file to have it explained"
            return Unread(file.name, reason, may_be_a_log=True) if re.search(MAY_ONLY_QUOTE, file.head) else None
        seam = chunk[-SEAM_BYTES:]
    return Unread(file.name, named_as)
