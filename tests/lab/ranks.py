"""Made-up records of ranks, for testing the judgement of a hang on its own."""

from ddpdoctor import Collective, GroupProgress, Location, RankProcess, RankState, RankStates, StackSummary
from ddpdoctor.model.frames import Frame
from ddpdoctor.model.ranks import by_state

LOOP = ((10, 20),)


def at(line, activity="collective", call="", source="", file="", motion="still", **state):
    """A rank at that line of train.py, whose lines 10 to 20 are the loop over the batches."""
    frame = Frame("/project/train.py", line, "main", LOOP if 10 <= line <= 20 else ())
    place = StackSummary(activity, call, Location(frame.path, line, "main"), source, file, (frame,))
    return RankState(place=place, motion=motion, **state)


def called(number, name="all_reduce", shape="", line=None, group="0", waits=True):
    """The progress of a rank whose last collective is this one."""
    call = Collective(number, name, shape, line and Location("/project/train.py", line, "main"))
    return GroupProgress(group, number, number if waits else None, (call,))


def job(*states, world_size=None, **fields):
    """The section of a job with these ranks, from 0, that was watched for 10 s. None leaves a rank out."""
    ranks = [(RankProcess(rank, 4000 + rank), state) for rank, state in enumerate(states) if state]
    watched = {"watched_seconds": 10.0, "still_seconds": 10.0, "pid": 3999, **fields}
    return RankStates(by_state(ranks), world_size or len(states), **watched)


BACKWARD = at(15, call="backward", source="loss.backward()")
BARRIER = at(25, call="barrier", source="dist.barrier()")
