"""A plug-in's error on a running job says "The job hangs", and kills, only if its Problem is a hang."""

import pytest

from tests.lab.hangs import Job, torchrun, under_run
from tests.lab.plugins import install_plugin

pytestmark = pytest.mark.lab
PLUGIN = """
from ddpdoctor import Problem, RankStates, check

ASLEEP = Problem("site-asleep", "A rank sleeps", is_hang={is_hang})

@check("site.asleep", scope="ranks")
def nobody_sleeps(facts):
    if any(rank.state.describe() == "sleeping" for rank in facts[RankStates].each()):
        yield ASLEEP.error("This site forbids it.")
"""


def sleeping_job(folder, is_hang):
    variables = install_plugin(folder, {"site_plugin.py": PLUGIN.format(is_hang=is_hang)})
    return Job(under_run(torchrun("sleep", 0, ranks=2), "--on-hang=kill", seconds=2), folder, variables)


def test_an_error_that_is_no_hang_is_reported_and_kills_nothing(tmp_path):
    with sleeping_job(tmp_path, is_hang=False) as job:
        assert job.ready(2).hang_report().codes[0] == "site-asleep"
        assert "The job has a fault: 1 error" in job.output
        assert job.attach(seconds=2, env={"PYTHONPATH": tmp_path}).exit_code == 1
        assert "The job hangs" not in job.output
        assert "ending the job" not in job.output
        assert job.process.poll() is None


def test_an_error_that_is_a_hang_kills(tmp_path):
    with sleeping_job(tmp_path, is_hang=True) as job:
        assert job.ready(2).finish() == 124
        assert "The job hangs" in job.output
