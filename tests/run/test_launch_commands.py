import shlex
import shutil
import socket
import sys

import pytest

from ddpdoctor import Change, Finding, Job, Remedy, Report
from ddpdoctor.launchers.command import read_command
from ddpdoctor.launchers.resolve import resolve_job
from ddpdoctor.model.report import Configuration, Tool
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.run.fix import choose_fix
from ddpdoctor.run.transcript import Transcript

RULES = Catalog.installed().env_rules()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts3").write_text("a slots=1\nb slots=1\nc slots=1\n")
    for name in ("python", "torchrun", "accelerate", "accelerate-launch", "deepspeed", "ds", "make"):
        (tmp_path / name).write_text("#!/bin/sh\n" if name in ("python", "make") else f"#!{sys.executable}\n")
        (tmp_path / name).chmod(0o755)
    return lambda line, **env: read_command(shlex.split(line), {"PATH": str(tmp_path), "HF_HOME": str(tmp_path), **env})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python train.py --nnodes 3", ("none", None, None, 1, None, None)),
        ("make train", ("none", None, None, 1, None, None)),
        ("torchrun train.py --master_port 1", ("torchrun", "static", 1, 1, None, None)),
        ("torchrun --standalone --nproc_per_node=gpu -m pkg.train", ("torchrun", "standalone", None, 1, None, None)),
        (
            "torchrun -r 3 --nnodes 2:4 --rdzv_backend c10d --rdzv-endpoint [::1]:5 t.py",
            ("torchrun", "c10d", 1, 4, "::1", 5),
        ),
        ("torchrun --rdzv-backend=c10d --rdzv-endpoint=head t.py", ("torchrun", "c10d", 1, 1, "head", 29400)),
        (
            "python -uW ignore -m torch.distributed.launch --nproc 4 --use_env --master_port 7 t.py",
            ("launch", "static", 4, 1, None, 7),
        ),
        ("python -mtorch.distributed.run --nnodes=2 --master-addr=a t.py", ("torchrun", "static", 1, 2, "a", 29500)),
        (
            "accelerate launch --multi_gpu --num_processes 8 --num_machines 2 --main_process_ip a t.py",
            ("accelerate", "static", 4, 2, "a", 29500),
        ),
        ("accelerate launch --num_processes 2 t.py", ("none", None, None, 1, None, None)),
        ("accelerate-launch --multi_gpu --main_process_port 9 t.py", ("accelerate", "static", None, 1, None, 9)),
        ("ds --num_gpus 2 t.py", ("deepspeed", "static", 2, 1, None, 29500)),
        ("torchrun --nnodes 2 t.py", ("torchrun", "static", 1, 2, "127.0.0.1", 29500)),
        (
            "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint /shared/f t.py",
            ("torchrun", "c10d", 1, 2, None, None),
        ),
        ("deepspeed --hostfile=hosts3 --no_ssh --node_rank=2 t.py", ("deepspeed", "static", None, 1, None, None)),
        ("accelerate config", ("none", None, None, 1, None, None)),
        ("deepspeed --no_local_rank --num_gpus=2 --master_port 9 t.py", ("deepspeed", "static", 2, 1, None, 9)),
    ],
)
def test_the_job_that_a_command_describes(read, line, expected):
    job = resolve_job(read(line).job, {})
    assert (job.launcher, job.rendezvous, job.nproc_per_node, job.nnodes, job.master_addr, job.master_port) == expected


def test_variables_and_config_files_count_too(read, tmp_path):
    assert read("env A=1 PET_NPROC_PER_NODE=3 torchrun t.py").job.nproc_per_node == 3
    config = tmp_path / "config.yaml"
    config.write_text("distributed_type: MULTI_GPU\r\nnum_processes: 4\r\nmain_process_port: 29911\r\n", "utf-8-sig")
    job = resolve_job(read(f"accelerate launch --config_file {config} t.py").job, {})
    assert (job.launcher, job.nproc_per_node, job.master_port) == ("accelerate", 4, 29911)


def test_the_gpus_that_a_launcher_chooses_and_the_nodes_that_it_starts_itself(read):
    included = read("deepspeed --include localhost:2,3 t.py")
    assert (included.gpus, included.job.nproc_per_node) == ("2,3", 2)
    assert read("accelerate launch --gpu_ids 1,2 t.py").gpus == "1,2"
    assert read("accelerate launch --gpu_ids all t.py").gpus is None
    assert read("deepspeed --num_gpus 2 t.py", CUDA_VISIBLE_DEVICES="2,3").gpus == "0,1"
    for line in (
        "deepspeed --hostfile hosts3 t.py",
        "torchrun --nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint a t.py",
    ):
        assert resolve_job(read(line).job, {}).place is None


@pytest.mark.parametrize(("version", "rendezvous"), [("1.7.0", "static"), ("1.8.1", "standalone")])
def test_only_a_recent_accelerate_leaves_a_busy_port(read, tmp_path, version, rendezvous):
    (tmp_path / f"accelerate-{version}.dist-info").mkdir()
    (tmp_path / f"accelerate-{version}.dist-info/METADATA").write_text(f"Name: accelerate\nVersion: {version}\n")
    with socket.create_server(("127.0.0.1", 0)) as held:
        job = read(f"accelerate launch --multi_gpu --main_process_port {held.getsockname()[1]} t.py").job
    assert resolve_job(job, {}).rendezvous == rendezvous


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_deepspeeds_lists_of_hosts_and_gpus(read, tmp_path):
    assert read(f"deepspeed -H hosts3 -i other:0@{socket.gethostname()}:3,1 t.py").gpus == "1,3"
    program(tmp_path / "nvidia-smi", "echo 'GPU 0: A'; echo 'GPU 1: A'; echo '  MIG 1g'; echo 'GPU 2: A'")
    assert read("deepspeed --exclude localhost:1 t.py", CUDA_VISIBLE_DEVICES="1").gpus == "0,2"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("deepspeed --hostfile hosts3 t.py", "deepspeed"),
        ("deepspeed --hostfile hosts3 --no_ssh t.py", None),
        ("deepspeed --hostfile missing t.py", None),
        ("accelerate launch --use_deepspeed --num_machines 2 t.py", "deepspeed"),
        ("accelerate launch --use_deepspeed --num_machines 2 --deepspeed_multinode_launcher standard t.py", None),
        pytest.param(f"{shutil.which('mpirun')} -H a,b python t.py", "mpirun", marks=pytest.mark.lab),
        pytest.param(f"{shutil.which('mpirun')} -n 2 python t.py", None, marks=pytest.mark.lab),
    ],
)
def test_who_starts_ranks_over_ssh(read, line, expected):
    assert resolve_job(read(line).job, {}).over_ssh == expected


def test_a_rank_knows_whose_flags_its_user_writes():
    rank = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    elastic = {"LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "x"}
    deepspeed = {"CROSS_RANK": "0", "CROSS_SIZE": "2", "LOCAL_SIZE": "1"}
    accelerate = {"ACCELERATE_MIXED_PRECISION": "no"}
    starters = [{}, elastic, {**elastic, **accelerate}, deepspeed, {**deepspeed, **accelerate}]
    jobs = [resolve_job(Job(), {**rank, **variables}) for variables in starters]
    assert [job.users_launcher for job in jobs] == [
        "none",
        "torchrun",
        "accelerate",
        "deepspeed",
        "accelerate-deepspeed",
    ]


def test_py_is_asked_which_python_it_starts(read, tmp_path):
    """The stand-in chooses as PEP 397 says: by its first argument, else by the script's #! line, else the newest."""
    for version in ("3.8", "3.9", "3.12"):
        (tmp_path / f"python{version}").symlink_to(sys.executable)
    choose = 'case $1 in -3.*) v=${1#-}; shift;; *) read -r v < "$1"; v=${v##*python};; esac'
    program(tmp_path / "py", f'{choose}; exec python${{v:-3.12}} "$@"')
    (tmp_path / "old.py").write_text("#!/usr/bin/python3.8\nopen('ran', 'w')")
    assert read("py -3.9 old.py").job.python == str(tmp_path / "python3.9")
    assert read("py old.py").job.python == str(tmp_path / "python3.8")
    assert not (tmp_path / "ran").exists()
    launch = read("py -3.9 -u -m torch.distributed.run --nproc_per_node 3 t.py").job
    assert (launch.python, launch.launcher, launch.nproc_per_node) == (str(tmp_path / "python3.9"), "torchrun", 3)
    assert not read("py -3.5 old.py").is_readable


def test_the_interpreter_is_the_launchers_own(read, tmp_path):
    assert read("torchrun t.py").job.python == sys.executable
    assert read("make").job.python is None
    (tmp_path / "torchrun").write_text("#!/usr/bin/env bash\nexec shim torchrun\n")
    assert read("torchrun t.py").job.python == str(tmp_path / "python")


def test_changed_flags_replace_the_launchers_and_never_the_scripts(read):
    command = read("torchrun --standalone --master_port 1 --nnodes=1 t.py --master_port 1")
    changed = command.with_flags({"--master-port": "2", "--standalone": None}, (1, 13))
    assert shlex.join(changed) == "torchrun --master_port 2 --nnodes=1 t.py --master_port 1"


def report_with(change, proof="passed"):
    finding = Finding("x", "error", "", remedies=(Remedy("", change=change, proof=proof),))
    return Report(1, Tool("", ""), "not-ready", (finding,), working=Configuration("", "none", change))


@pytest.mark.parametrize(
    ("report", "job"),
    [
        (report_with(Change(env={"A": "1"}), proof="not-tried"), Job()),
        (report_with(Change(backend="gloo")), Job()),
        (report_with(Change(env={"CUDA_VISIBLE_DEVICES": "0"})), Job()),
        (report_with(Change(launcher_args={"--local-addr": "127.0.0.1"})), Job(launcher="accelerate")),
        (report_with(Change(env={"GLOO_SOCKET_IFNAME": "eth0"})), Job(over_ssh="mpirun")),
        (report_with(Change(env={"LD_PRELOAD": "x"})), Job(nnodes=2)),
    ],
)
def test_what_fix_refuses(report, job):
    assert choose_fix(report, job, RULES) == (Change(), [])


def test_each_node_applies_its_own_part():
    change = Change(per_node={str(node): Change(env={"GLOO_SOCKET_IFNAME": f"eth{node}"}) for node in (0, 1)})
    assert choose_fix(report_with(change), Job(nnodes=2, node_rank=1), RULES)[0] == Change(
        env={"GLOO_SOCKET_IFNAME": "eth1"}
    )


def test_the_transcript_keeps_both_ends_and_every_line_number():
    transcript = Transcript()
    transcript.add("out", b"first\nhalf a li")
    transcript.add("err", b"between\n")
    transcript.add("out", b"ne\n")
    for _ in range(400):
        transcript.add("out", (b"x" * 99 + b"\n") * 500)
    transcript.add("err", b"last")
    lines = transcript.open().read().splitlines()
    assert (lines[:3], lines[-1], len(lines)) == ([b"first", b"between", b"half a line"], b"last", 200_004)
    assert sum(map(len, lines)) < 10_000_000
