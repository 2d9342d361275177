"""What `run` says of a script that depends on the value of PYTHONPATH."""

from ddpdoctor import JobActivity
from ddpdoctor.model.activity import PythonpathUse
from ddpdoctor_checks.training.pythonpath import scripts_saw_their_own_pythonpath
from tests.lab.cases import Fires, Quiet, each
from tests.lab.facts import machine

USES = (PythonpathUse("/project/train.sh", 2, "export PYTHONPATH=${PYTHONPATH:-src}", is_a_default=True),)
CASES = {
    "it was found too late": Fires(
        scripts_saw_their_own_pythonpath,
        machine(JobActivity(hook_is_on_pythonpath=True, pythonpath_uses=USES)),
        "hook-changed-pythonpath",
        "warning",
    ),
    "it was found in time": Quiet(scripts_saw_their_own_pythonpath, machine(JobActivity(pythonpath_uses=USES))),
    "there is none": Quiet(scripts_saw_their_own_pythonpath, machine(JobActivity(hook_is_on_pythonpath=True))),
}


@each(CASES)
def test_case(case, snapshot):
    case.verify(snapshot)
