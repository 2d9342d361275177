"""Writes docs/api.md from the docstrings of the public names."""

import ast
import importlib
import inspect

from ddpdoctor.plugins.context import ClusterView, Node
from tests.reference.source import defined_in, definitions, prose, table

MODULES = ("ddpdoctor", "ddpdoctor.logs", "ddpdoctor.scan")
INTRODUCTION = """# Python reference

Most plug-ins need only the first section. [Writing a check](plugins.md) and [`preflight()`](preflight.md) show the
names in use. A name that is not on this page is private. `make reference` writes the page from the source."""
SECTIONS = (
    ("A check", "ddpdoctor", "check probe Section Facts Problem Finding Remedy Case"),
    (
        "Child processes, messages in logs, and fixes that are tried",
        "ddpdoctor",
        "Context Outcome Signature Change Step",
    ),
    ("Inside a trial or a running job", "ddpdoctor", "TrialStage EnvVar Patch Firing JobActivity RankStates"),
    ("Observing a running job", "ddpdoctor", "Recorder Reducer RankRecords Sample"),
    ("A rule for `scan`", "ddpdoctor.scan", "scan_rule Place Source PythonSource"),
    ("In a training script", "ddpdoctor", "preflight diagnose Report PreflightError UsageError"),
)
"""The title, the module and the names that are described in full. Every other public name gets one row."""
PLUMBING = ("key", "validate")


def page():
    yield INTRODUCTION
    for title, module, names in SECTIONS:
        yield f"## {title}"
        yield f"Import these from `{module}`."
        yield from _in_full([_public(module, name) for name in names.split()])
    yield "## Other names"
    yield "These are the types of the fields above, rules for logs, and small utilities."
    for module in MODULES:
        described = {name for _, home, names in SECTIONS if home == module for name in names.split()}
        others = sorted(set(importlib.import_module(module).__all__) - described, key=str.lower)
        yield from _in_brief(f"`{module}`", [_public(module, name) for name in others])
    yield from _in_brief("`context.cluster`", [_definition(cls.__name__, cls) for cls in (ClusterView, Node)])


def _public(module, name):
    return _definition(name, getattr(importlib.import_module(module), name))


def _definition(name, value):
    named = [each for each in definitions("ddpdoctor") if each.name == name and each.value is value]
    assert named and named[0].doc, f"{name} is public and has no docstring"
    return named[0]


def _members(definition):
    """What a class defines in public. Anything else has no members."""
    body = definition.node.body if isinstance(definition.node, ast.ClassDef) else []
    return [member for member in defined_in(body) if not member.name.startswith("_") and member.name not in PLUMBING]


def _is_made_by_hand(definition):
    return isinstance(definition.node, ast.ClassDef) and any(
        member.name == "__init__" for member in defined_in(definition.node.body)
    )


def _member_usage(definition, member):
    return _usage(member, getattr(definition.value, member.name, None))


def _in_full(found):
    functions = [definition for definition in found if not isinstance(definition.node, ast.ClassDef)]
    rows = [(_usage(function, function.value), prose(function.doc)) for function in functions]
    yield table(("Name", ""), rows) if rows else ""
    for definition in found:
        if definition not in functions:
            yield from _class(definition)


def _class(definition):
    yield f"### `{definition.name}`"
    yield prose(definition.doc)
    members = _members(definition)
    fields = [f"`{member.name}`" for member in members if not isinstance(member.node, ast.FunctionDef)]
    if _is_made_by_hand(definition):
        yield f"{_usage(definition, definition.value)} makes one."
    yield f"Has {', '.join(fields)}." if fields else ""
    rows = [(_member_usage(definition, member), prose(member.doc)) for member in members if member.doc]
    yield table(("Member", ""), rows) if rows else ""


def _in_brief(title, found):
    yield f"### {title}"
    yield table(("Name", "", "Has"), map(_row, found))


def _row(definition):
    is_called = _is_made_by_hand(definition) or isinstance(definition.node, ast.FunctionDef)
    name = _usage(definition, definition.value) if is_called else f"`{definition.name}`"
    members = ", ".join(_member_usage(definition, member) for member in _members(definition))
    return name, prose(definition.doc.partition("\n\n")[0]), members


def _usage(definition, value):
    """The name, and for what is called, its parameters."""
    if not (isinstance(definition.node, (ast.FunctionDef, ast.ClassDef)) and callable(value)):
        return f"`{definition.name}`"
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]
    return f"`{definition.name}{inspect.Signature(parameters)}`"
