"""`make accuracy` fails when an answer changes for the worse, or a log can't be read."""

import subprocess

import pytest

from tests.accuracy.__main__ import judge
from tests.accuracy.public_logs import PublicLog, Unreadable, load
from tests.logs.reading import FINISHED, NO_NCCL, OUT_OF_MEMORY, explain, traceback

OOM_ANSWER = "exit 1, cuda-oom, setup.py:17"


def oom_log(**fields):
    return PublicLog(
        **{"id": "a", "repo": "ada/job", "commit": "0" * 40, "path": "a.log", "accept": ["cuda-oom"], **fields}
    )


def test_each_listed_log_has_an_answer_and_an_id_of_its_own():
    logs = load()
    assert len({log.id for log in logs if log.answer}) == len(logs)


def test_the_listed_answer_passes():
    assert judge(oom_log(answer=OOM_ANSWER), explain(traceback(OUT_OF_MEMORY)), update=False) == ""


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize("text", [traceback(NO_NCCL), FINISHED])
def test_a_wrong_answer_fails_and_is_never_listed(text, update):
    assert "That is wrong" in judge(oom_log(answer=OOM_ANSWER), explain(text), update)


def test_a_known_miss_may_not_get_worse():
    log = oom_log(answer="exit 1, nccl-not-built, setup.py:17", known_miss=True)
    assert judge(log, explain(traceback(NO_NCCL)), update=False) == ""
    assert "That is wrong" in judge(log, explain(FINISHED), update=False)


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """That of a repository on this machine, which git takes for ada/job on GitHub."""
    origin = tmp_path / "ada" / "job"
    origin.mkdir(parents=True)
    (origin / "a.log").write_text("one\ntwo\nthree\n")
    settings = tmp_path / "gitconfig"
    settings.write_text(
        f'[url "{tmp_path.as_uri()}/"]\ninsteadOf = https://github.com/\n'
        "[uploadpack]\nallowFilter = true\nallowAnySHA1InWant = true\n[user]\nname = Ada\nemail = ada@example.org\n"
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    for arguments in (["init"], ["add", "a.log"], ["commit", "-m", "Add a log"]):
        subprocess.run(["git", *arguments], cwd=origin, check=True, capture_output=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=origin, text=True).strip()


def test_a_missing_clone_is_fetched(commit, tmp_path):
    assert oom_log(commit=commit, lines=[2, 3]).read(tmp_path / "clones") == b"two\nthree\n"


def test_a_log_that_is_not_in_its_commit_is_unreadable(commit, tmp_path):
    with pytest.raises(Unreadable):
        oom_log(commit=commit, path="gone.log").read(tmp_path / "clones")
