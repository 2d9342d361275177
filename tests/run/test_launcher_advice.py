"""Advice for accelerate, DeepSpeed and mpirun, followed as it is printed, and what the real ranks then get."""

import base64
import json

import pytest

from ddpdoctor import Case, Change, Job, Shell, free_port
from ddpdoctor.diagnosis.remedies import steps_for
from ddpdoctor.launchers.parsed import job_from_settings
from ddpdoctor.launchers.resolve import resolve_job
from ddpdoctor_checks.gpu.hardware import hardware_is_sound
from tests.lab.cases import remedies
from tests.lab.doctor import DOCTOR, run
from tests.lab.facts import cards, machine
from tests.lab.launchers import ranks_got
from tests.logs.reading import explain

ACCELERATE = "accelerate launch --multi_gpu --num_processes 2"
LIBUV_LOG = r"""Traceback (most recent call last):
  File "C:\env\Lib\site-packages\accelerate\commands\launch.py", line 793, in multi_gpu_launcher
    distrib_run.run(args)
RuntimeError: use_libuv was requested but PyTorch was built without libuv support
"""
OVER_PDSH = "deepspeed --hostfile hosts --master_addr host0"
MPIRUN = "mpirun --allow-run-as-root --mca plm_rsh_agent ssh -H host0,host1 -x MASTER_ADDR=host0 -x MASTER_PORT=29500"


def code_of(steps, text):
    """The lines of the one step that has this text, from a report's JSON or from a Remedy."""
    steps = [step if isinstance(step, dict) else vars(step) for step in steps]
    [lines] = [step["code"] for step in steps if text in step["text"]]
    return "\n".join(lines)


def without_gpu_1(job):
    facts = machine(job, gpus=cards(3, odd={1: {"ecc_errors": 3}}))
    [finding] = hardware_is_sound(facts)
    return next(remedy for remedy in remedies(finding, facts) if remedy.change)


def started_by_deepspeed(node_rank, **gpus_by_host):
    world_info = base64.urlsafe_b64encode(json.dumps(gpus_by_host).encode())
    settings = {"world_info": world_info, "node_rank": node_rank, "master_addr": "host0", "master_port": 29500}
    return resolve_job(job_from_settings(Job(launcher="deepspeed", others_take_part=False), settings)[0], {})


@pytest.mark.matrix
def test_accelerate_takes_the_libuv_workaround_from_a_log(launchers):
    finding = explain(LIBUV_LOG).findings[0]
    [remedy] = [each for each in remedies(finding, job=Job(launcher="accelerate")) if "use a file" in each.summary]
    assert code_of(remedy.steps, "these arguments") == code_of(finding.remedies[0].steps, "these arguments")
    done = launchers.run(f"{ACCELERATE} {code_of(remedy.steps, 'these arguments')}", pasted=remedy.commands)
    assert ranks_got("MASTER_ADDR", done) == ["127.0.0.1"] * 2
    assert ranks_got("USE_LIBUV", done) == ["0"] * 2


@pytest.mark.matrix
@pytest.mark.parametrize("way", ["", "--dry-run"])
def test_accelerate_gets_its_address_from_a_variable_and_the_doctor_sees_that(launchers, host, way):
    host.resolve(host0=None)
    line = f"{ACCELERATE} --rdzv_backend c10d"
    remedy = launchers.run(line, host, f"--json {way}").proved("hostname-unresolvable")
    assert remedy["commands"] == ["export PET_LOCAL_ADDR=127.0.0.1"]
    assert [step["code"] for step in remedy["steps"]] == [[]]
    done = launchers.run(line, host, f"--json {way}", remedy["commands"], GLOO_SOCKET_IFNAME="lo")
    assert done.codes == []
    assert ranks_got("MASTER_ADDR", done) == ([] if way else ["127.0.0.1"] * 2)


@pytest.mark.matrix
def test_deepspeed_leaves_out_the_bad_gpu(launchers):
    """DeepSpeed takes LOCAL_SIZE for the number of devices where it has only CPUs."""
    remedy = without_gpu_1(started_by_deepspeed(0, localhost=[0, 1, 2]))
    line = f"deepspeed --master_port {free_port()} {code_of(remedy.steps, 'in place of --num_gpus')}"
    done = launchers.run(line, pasted=remedy.commands, LOCAL_SIZE=3, CUDA_VISIBLE_DEVICES="0,1,2")
    assert ranks_got("CUDA_VISIBLE_DEVICES", done) == ["0,2"] * 2


@pytest.mark.matrix
def test_deepspeed_leaves_out_the_bad_gpu_of_one_host(launchers, two_hosts):
    launchers.write("hosts", "host0 slots=1\nhost1 slots=3\n")
    remedy = without_gpu_1(started_by_deepspeed(1, host0=[0], host1=[0, 1, 2]))
    done = launchers.run(f"{OVER_PDSH} {code_of(remedy.steps, 'these arguments')}", two_hosts[0])
    assert ranks_got("CUDA_VISIBLE_DEVICES", done) == ["0", "0,2", "0,2"]


def test_accelerate_is_kept_from_choosing_gpus_and_counts_the_processes_of_all_machines():
    remedy = without_gpu_1(Job(launcher="accelerate", nnodes=2))
    assert remedy.commands == ("export CUDA_VISIBLE_DEVICES=0,2",)
    assert code_of(remedy.steps, "these arguments") == "--gpu_ids all --num_processes 4"


@pytest.mark.matrix
def test_a_variable_reaches_the_ranks_that_deepspeed_starts_over_ssh(launchers, two_hosts):
    launchers.write(".deepspeed_env", "GLOO_SOCKET_IFNAME=eth7\n")
    stopped = launchers.run(OVER_PDSH, two_hosts[0], "--json")
    remedy = stopped.proved("socket-ifname-not-found")
    launchers.write(".deepspeed_env", f"GLOO_SOCKET_IFNAME=eth7\n{code_of(remedy['steps'], '.deepspeed_env')}\n")
    done = launchers.run(OVER_PDSH, two_hosts[0], "", remedy["commands"])
    assert ranks_got("GLOO_SOCKET_IFNAME", done) == ["eth0"] * 2


@pytest.mark.matrix
def test_a_value_arrives_unchanged_through_deepspeeds_file(launchers, two_hosts):
    value = 'it\'s "$HOME" `id` a\\b'
    steps = steps_for(
        Change(env={"AWKWARD": value}), Case(Shell(), job=Job(launcher="deepspeed", over_ssh="deepspeed"))
    )
    launchers.write(".deepspeed_env", code_of(steps, ".deepspeed_env"))
    assert ranks_got("AWKWARD", launchers.run(OVER_PDSH, two_hosts[0])) == [value] * 2


@pytest.mark.matrix
def test_fix_sets_a_variable_over_ssh_only_where_the_hook_takes_it_there(launchers, two_hosts):
    launchers.write(".deepspeed_env", "GLOO_SOCKET_IFNAME=eth7\n")
    refused = launchers.run(OVER_PDSH, two_hosts[0], "--fix --no-hook", GLOO_SOCKET_IFNAME="eth7")
    assert "no change that --fix can make was proved" in refused.err
    assert ".deepspeed_env" in refused.out + refused.err
    done = launchers.run(OVER_PDSH, two_hosts[0], "--fix")
    assert ranks_got("GLOO_SOCKET_IFNAME", done) == ["eth0"] * 2
    assert ".deepspeed_env" in done.err.partition("To make it permanent")[2]


@pytest.mark.matrix
def test_a_variable_reaches_the_ranks_that_mpirun_starts_over_ssh(launchers, two_hosts):
    def mpirun(arguments, program, pasted=()):
        script = "\n".join([*pasted, f"{MPIRUN} {arguments} {program}"])
        return run([*two_hosts[0].enter, "sh", "-ec", script], launchers.env, cwd=launchers.folder)

    check = f"{' '.join(DOCTOR)} --json"
    remedy = mpirun("-x GLOO_SOCKET_IFNAME", check, ["export GLOO_SOCKET_IFNAME=eth7"]).finding(
        "socket-ifname-not-found"
    )["remedies"][0]
    done = mpirun(code_of(remedy["steps"], "give mpirun"), "printenv GLOO_SOCKET_IFNAME", remedy["commands"])
    assert done.out.split() == ["eth0"] * 2
    assert mpirun("", "printenv GLOO_SOCKET_IFNAME", remedy["commands"]).exit_code != 0


@pytest.mark.parametrize("program", ["deepspeed", "mpirun"])
def test_a_variable_of_one_node_is_not_put_where_all_nodes_get_it(program):
    change = Change(per_node={"1": Change(env={"GLOO_SOCKET_IFNAME": "eth1"})})
    [step] = steps_for(change, Case(Shell(), job=Job(nnodes=2, over_ssh=program)))
    assert "start-up file on node 1" in step.text
    assert step.code == ("export GLOO_SOCKET_IFNAME=eth1",)
