"""python -m tests.lab.examples: writes reports/ and the README's picture, from real runs."""

import io
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tests.lab import pythons
from tests.lab.doctor import DOCTOR, ROOT, doctor, finish, start
from tests.lab.hosts import Network
from tests.lab.windows import Windows, install_doctor

REPORTS = ROOT / "reports"
WINDOWS_CASES = {"1.7.1": [], "1.11.0": ["--backend=nccl"], "2.4.1": [], "2.9.1": []}


def blocked_cluster(folder):
    with Network(folder) as network:
        hosts = [network.add() for _ in range(3)]
        hosts[2].firewall("iifname eth0 tcp flags == syn drop")
        hosts[2].firewall("oifname eth0 tcp flags == syn tcp dport != 29500 drop", hook="output")
        job = ["--nnodes=3", "--master-addr=host0", "--nproc-per-node=1", "--json"]
        started = [
            start([*host.enter, *DOCTOR, *job, f"--node-rank={rank}"], neutral()) for rank, host in enumerate(hosts)
        ]
        return next(iter([finish(process) for process in started]))


def neutral():
    """Redaction turns the home folder into ~, so this keeps the checkout's own path out of the examples."""
    return {"HOME": ROOT}


def picture(report):
    shown = doctor("show", report, env={"FORCE_COLOR": 1, "COLUMNS": 100, "TERM": "xterm-256color"})
    console = Console(record=True, width=100, file=io.StringIO())
    console.print(Text.from_ansi(f"> ddpdoctor --backend nccl\n{shown.out}"))
    svg = console.export_svg(title="ddpdoctor", unique_id="report")
    fonts = slice(svg.index("@font-face"), svg.index(".report-matrix"))
    return (svg[: fonts.start] + svg[fonts.stop :]).replace("<svg ", '<svg xml:space="preserve" ', 1)


def main():
    (REPORTS / "schema.json").write_text(doctor("schema").out)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (REPORTS / "healthy.json").write_text(doctor("--json", env=neutral()).out)
        (REPORTS / "cluster-blocked.json").write_text(blocked_cluster(folder).out)
        site = install_doctor(folder / "site")
        for torch, flags in WINDOWS_CASES.items():
            machine = Windows(pythons.build(f"windows-{torch}"), site)
            (REPORTS / f"windows-torch-{torch}.json").write_text(
                machine.doctor("--json", "--budget=600", *flags, cwd=folder).out
            )
    (REPORTS / "cluster-blocked.md").write_text(
        doctor("show", REPORTS / "cluster-blocked.json", "--format=markdown").out
    )
    (ROOT / "docs/report.svg").write_text(picture(REPORTS / "windows-torch-1.11.0.json"))


if __name__ == "__main__":
    main()
