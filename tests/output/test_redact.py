import getpass
import json
import socket
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpdoctor import Problem
from ddpdoctor.output.redact import redact
from tests.lab.doctor import doctor
from tests.logs.reading import catalog

TOKEN = "hf_" + "Zq7" * 11


def redacted(text, **facts):
    return redact({"facts": facts, "text": text})["text"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/mrossi/x.py", and mrossi_env', 'File "/home/<user-N>/x.py", and <user-N>_env'),
        ("C:\\Users\\Li Wei\\env and C:/users/li wei/t", "C:\\Users\\<user-N>\\env and C:/users/<user-N>/t"),
        ("connect to (gpu-17, 29500); gpu-17.log", "connect to (<host-N>, 29500); <host-N>.log"),
        ("dgx4:12:34 [0] NCCL INFO eth0:10.1.2.3<0>", "<host-N>:12:34 [0] NCCL INFO eth0:<address-N><0>"),
        ("login3.hpc.uni.edu is down", "<host-N> is down"),
        ("[2001:db8::7]:1 [::ffff:10.0.0.9]:1 0c:42:a1:00:00:01", "[<address-N>]:1 [::ffff:<address-N>]:1 <address-N>"),
        ("GPU-5fd4f087-86f3-7a43-b711-4771313afc50", "<gpu-N>"),
        ("https://bob:p@ss@pkgs.corp/simple", "https://<hidden>@<host-N>/simple"),
        (
            f"--hub_token abc --lr 1 WANDB_API_KEY='a b' {TOKEN}",
            "--hub_token <hidden> --lr 1 WANDB_API_KEY='<hidden>' <hidden>",
        ),
        ("['train.py', '--password', 'abc']", "['train.py', '--password', '<hidden>']"),
        ("name@163.com, Name@Example.com, o'neil+ml@uni.ac.uk", "<user-N>@<host-N>, " * 2 + "<user-N>@<host-N>"),
        ("a@b.io josé@lab.technology kim%40naver.com", "<user-N>@<host-N> <user-N>@<host-N> <user-N>%40<host-N>"),
        (
            "ssh jo@dgx; mrossi@gpu-07:~$ kim@10.1.2.3",
            "ssh <user-N>@<host-N>; <user-N>@<host-N>:~$ <user-N>@<address-N>",
        ),
        ("/home1/mrossi /home/users/kim/x /u/lee/x", "/home1/<user-N> /home/users/<user-N>/x /u/<user-N>/x"),
        ("/global/homes/m/mrossi /home1/01234/kim", "/global/homes/m/<user-N> /home1/<user-N>/<user-N>"),
        ("/mnt/c/Users/First Last/x, /c/Users/Li Wei is", "/mnt/c/Users/<user-N>/x, /c/Users/<user-N> is"),
        (r"'C:\\Users\\O'Neil\\x' ~kim/x", r"'C:\\Users\\<user-N>\\x' ~<user-N>/x"),
        ("eth0:fe80::1<0> 10.0.0.1-10.0.0.9 ip-10-0-0-1", "eth0:<address-N><0> <address-N>-<address-N> <host-N>"),
        ("NCCL 10.1.2.3:29500, cudnn 9.1.0.70 on 10.1.2.4", "NCCL <address-N>:29500, cudnn 9.1.0.70 on <address-N>"),
    ],
)
def test_what_identifies_or_unlocks_is_replaced(text, expected):
    assert redacted(text).translate(str.maketrans("123456789", "N" * 9)) == expected.translate(
        str.maketrans("123456789", "N" * 9)
    )


@pytest.mark.parametrize(
    "text",
    [
        "127.0.0.1:29500 127.0.1.1 0.0.0.0 [::]:1 ::1 172.17.0.2 localhost",
        "nvidia-cublas-cu12==12.4.5.8, driver 550.54.14, NCCL 2.21.5, 00000000:3B:00.0 at 12:30:45",
        "torch.distributed.elastic.agent.server.api https://download.pytorch.org/whl/cu126 c10d::ProcessGroup",
        "for key: store_based_barrier_key:1 (world_size=4), max_tokens=5",
        "cudnn 9.1.0.70, nvidia-curand-cu12   10.3.5.147, libcublas=12.4.5.8, Driver Version: 31.0.15.3623",
        "compiled with cuDNN (9.1.0.70) but found 8.9.2.26; torch>=2.4.0.1; libcudnn.so.9.1.0.70",
        "q@k.transpose, q@k.transpose(-2, -1), a@b.mT, x@self.fc, q@k, hidden@layer.weight",
        "out = attn@value",
        "x[1::2] x[::2] x[:, 10::20] x[2000::2] Add::add",
        "pkg@1.2.3 image@sha256:0a git@github.com:a/b.git memcpy@GLIBC_2.14 @torch.no_grad()",
        "master_addr=args.master_addr, self.model.net, MASTER_ADDR=gethostname()",
        "use tcp://HOST:PORT, or set --master-addr to node 0's name",
        "/home/$USER/x /opt/cuda_home/lib /opt/homebrew/bin /run/user/1000/bus",
    ],
)
def test_what_a_maintainer_needs_is_kept(text):
    assert redacted(text) == text


def test_a_user_called_a_on_a_host_called_torch_garbles_nothing(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "a")
    monkeypatch.setattr(socket, "gethostname", lambda: "torch")
    text = "a rank of torch 2.4 in /home/a/lib/torch/x.py dialled torch:29500"
    document = redact({"facts": {"host": {"hostname": "torch"}, "torch": {}}, "text": text})
    assert document["text"] == "a rank of torch 2.4 in /home/<user-1>/lib/torch/x.py dialled <host-1>:29500"
    assert document["facts"] == {"host": {"hostname": "<host-1>"}, "torch": {}}


def test_a_version_under_a_packages_name_is_kept():
    packages = {"nvidia-curand-cu12": "10.3.5.147", "opencv-python": "4.10.0.84", "gateway": "10.3.5.147"}
    assert redact(packages) == {**packages, "gateway": "<address-1>"}


@pytest.mark.parametrize("name", ["build", "memory", "launcher", "network", "collective"])
def test_the_doctors_own_words_stay_whole_whoever_runs_it(name, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: name)
    problems = {"findings": [{"title": problem.title, "why": problem.why} for problem in catalog().of(Problem)]}
    assert name in str(problems)
    assert redact(problems) == problems
    assert redacted(f"/scratch/{name}/x USER={name}") == "/scratch/<user-1>/x USER=<user-1>"


@pytest.mark.parametrize("name", ["loki", "hydra", "tesla", "kim", "Li Wei", "_ada"])
@pytest.mark.parametrize("form", ["ask {} now", "{}_env", "run-{}.log", "/scratch/{}/x"])
def test_a_known_name_is_replaced_wherever_it_occurs(name, form):
    assert redacted(form.format(name), user=name).replace("_<", "<") == form.format("<user-1>")


def test_a_known_name_is_no_part_of_a_longer_word():
    assert redacted("kimchi akim gpu-07 gpu-070", user="kim", host="gpu-07") == "kimchi akim <host-1> gpu-070"


@pytest.mark.parametrize("name", ["max", "will", "build"])
def test_a_user_whose_name_is_a_word_gets_advice_that_works(name):
    advice = "This build will fail: export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128"
    assert redacted(advice, user=name) == advice


def test_a_plug_ins_title_may_hold_a_name():
    document = redact({"user": "loki", "findings": [{"title": "loki has no quota", "why": "See a.wiki.corp."}]})
    assert document["findings"] == [{"title": "<user-1> has no quota", "why": "See <host-1>."}]


@pytest.mark.parametrize("name", ["accelerate", "deepspeed", "device", "launch", "training"])
def test_a_user_who_is_named_after_the_work_gets_commands_that_work(name):
    commands = "ACCELERATE_USE_CPU=true CUDA_LAUNCH_BLOCKING=1 deepspeed; tmux new -s training; cuda.set_device(0)"
    assert redacted(commands, user=name) == commands


@pytest.mark.parametrize(
    "piece",
    [
        *"a - . / \\ @ : ' \" , … 1. 1: a. a- a@ a:a@ :// ://a: eyJ- hf_ ?key= /home/ /Users/a %40 ~a".split(),  # noqa: SIM905
        *("token=", "key=", "key='", "key:(", "key,", "--token ", "login ", "login,", "curl -u", "auth(", "echo a"),
        *(" ", "\n", "Bearer ", "authorization ", "cookie:", "PRIVATE KEY-----", "9.1.0.70 ", "key=os."),
    ],
)
def test_hostile_text_takes_linear_time(piece):
    cues = " token login basic bearer cookie authorization -stdin hooks private key :// @ ? = hf_ …"

    def seconds(length):
        start = time.process_time()
        for lead in ("", "token", "password='", "wandb login"):
            redacted(lead + piece * (length // len(piece)) + cues)
        return time.process_time() - start

    assert seconds(16_000) < 16 * seconds(2_000) + 0.1


def test_aliases_are_stable_and_tell_nodes_apart():
    nodes = [{"hostname": "alpha.lab.example"}, {"hostname": "beta"}]
    first, second, again = redacted("alpha beta ALPHA.lab.example", nodes=nodes).split()
    assert first == again != second


def test_a_plug_ins_facts_are_covered_by_their_keys():
    facts = redact({"facts": {"site": {"serial": "1323", "api_key": "k", "user": "mrossi", "load": {"10.2.3.4": 1}}}})
    assert facts["facts"]["site"] == {
        "serial": "<hidden>",
        "api_key": "<hidden>",
        "user": "<user-1>",
        "load": {"<address-1>": 1},
    }


@given(
    st.lists(
        st.sampled_from(
            ["/home/", "bob", "@", "://", "10.0.0.1", " ", "token=", "(", "node7", ", 80)", "to ", "\\", "::"]
        )
    ).map("".join)
)
def test_no_text_breaks_it_and_no_address_gets_through(text):
    assert " 10.0.0.1 " not in redacted(f"{text} 10.0.0.1 ")


@pytest.mark.parametrize("format", ["json", "markdown"])
def test_nothing_planted_comes_out(format, tmp_path):
    home = tmp_path / "people" / "zwilliams"
    home.mkdir(parents=True)
    env = {
        "HOME": home,
        "LOGNAME": "zwilliams",
        "HF_TOKEN": "plain-looking-value",
        "SOMETHING_ELSE": "not-on-the-list",
        "NCCL_DEBUG_FILE": f"{home}/nccl.log\r",
        "NCCL_COMM_ID": "10.201.7.9:1234",
        "LD_LIBRARY_PATH": "/scratch/zwilliams/lib",
    }
    (home / "job.py").write_text(
        "import os, sys\n"
        "url = 'https://zwilliams:hunter2pass@data.secretlab.org/x'\n"
        f"raise ValueError(f\"{{url}} {TOKEN} {{os.environ['HF_TOKEN']}} {{sys.argv}}\")\n"
    )
    job = ["--", sys.executable, home / "job.py", "--api-key", "swordfish"]
    runs = [
        doctor("run", *flags, "--only=variables,network", "--skip=placement", "--format", format, *job, env=env)
        for flags in (["--dry-run"], [])
    ]
    assert "stray-characters" in runs[0].out
    assert "user-code-error" in runs[1].out.replace("\\", "")
    for planted in (
        "zwilliams",
        "plain-looking",
        "not-on-the-list",
        "10.201",
        "hunter2",
        "secretlab",
        "swordfish",
        TOKEN,
    ):
        assert planted not in json.dumps([run.out for run in runs])
