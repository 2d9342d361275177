"""Made-up Facts and Cases, for testing a check or a remedy on its own."""

from ddpdoctor import Case, Facts, Interpreter, Job, Shell
from ddpdoctor.advice.steps import advise


def facts_of(*sections, **job):
    return Facts.of(Job(**job), Interpreter("/env/bin/python", "3.11.7", "Linux"), *sections)


def found(check, facts):
    return [(finding.code, finding.severity) for finding in check(facts)]


def remedies(finding, facts=None, shell="sh", **known):
    """With `facts` the advice is for this machine, and without as for a log."""
    live = {"facts": facts, "job": facts.job, "live": True} if facts else {}
    return advise(finding, Case(Shell(shell), **{**live, **known})).remedies
