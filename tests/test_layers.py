"""The import rule: a package of the engine imports only from lower layers, and never from the checks."""

import ast
import importlib.util
import re
import shutil
import sys

import pytest

from tests.lab.doctor import ROOT


def layers():
    """Each part's layer, from the table in the manual, so that the two can't differ."""
    section = (ROOT / "docs/architecture.md").read_text().split("## The import rule")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (\d+) \| (.+?) \|", section, re.MULTILINE)
    return {name: int(layer) for layer, names in rows for name in re.findall(r"`(\w+)", names)}


def imports_of(path, root):
    """Each (module, name) that a file imports: anywhere in it, relative or absolute."""
    package = ".".join(path.relative_to(root).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((module, alias.name) for alias in node.names)


def may_import(importer, imported, layer_of):
    """Both are dotted names, split."""
    if imported[0] == "ddpdoctor_checks":
        return False
    if imported[0] != "ddpdoctor" or imported == ["ddpdoctor", "__version__"]:
        return True
    if len(imported) == 1 or imported[1] not in layer_of:  # The root's names come from the top layer.
        return False
    if importer[1] != imported[1]:
        return imported[1] == "inside" or layer_of[imported[1]] < layer_of[importer[1]]
    return importer[1:3] != ["cluster", "transport"] or imported[1:3] == ["cluster", "transport"]


def forbidden_imports(root):
    layer_of = layers()
    for path in sorted((root / "ddpdoctor").rglob("*.py")):
        importer = list(path.relative_to(root).with_suffix("").parts)
        if importer[1] in ("__init__", "__main__"):
            continue
        for module, name in imports_of(path, root):
            imported = [*module.split("."), name] if name else module.split(".")
            transport_examines = importer[1:3] == ["cluster", "transport"] and imported[:2] == ["ddpdoctor", "examine"]
            if transport_examines or not may_import(importer, imported, layer_of):
                yield f"{path.relative_to(root)} imports {'.'.join(imported)}"


def test_every_part_of_the_engine_has_a_layer():
    parts = {path.relative_to(ROOT).with_suffix("").parts[1] for path in (ROOT / "ddpdoctor").rglob("*.py")}
    assert parts - {"__init__", "__main__"} == set(layers())


def test_the_engine_imports_only_downward():
    assert list(forbidden_imports(ROOT)) == []


@pytest.mark.parametrize(
    ("file", "added"),
    [
        ("model/job.py", "from ddpdoctor.plugins.catalog import Catalog"),
        ("output/text.py", "import ddpdoctor.plugins.catalog"),
        ("examine/schedule.py", "def later():\n    from ddpdoctor.cluster import merge"),
        ("trial/runner.py", "if TYPE_CHECKING:\n    from ..examine.schedule import Task"),
        ("logs/explain.py", "from ddpdoctor import scan"),
        ("logs/explain.py", "from ddpdoctor import Problem"),
        ("cluster/transport/wire.py", "from ddpdoctor.examine.examination import Examination"),
        ("cluster/transport/wire.py", "from ..view import Cluster"),
        ("cli/main.py", "from ddpdoctor_checks.facts.nvml import Gpus"),
    ],
)
def test_a_forbidden_import_is_caught(tmp_path, file, added):
    (tmp_path / "ddpdoctor" / file).parent.mkdir(parents=True)
    with open(shutil.copy(ROOT / "ddpdoctor" / file, tmp_path / "ddpdoctor" / file), "a") as source:
        source.write(f"\n{added}\n")
    (found,) = forbidden_imports(tmp_path)
    assert found.startswith(f"ddpdoctor/{file} imports ")


@pytest.mark.skipif(sys.version_info < (3, 10), reason="needs sys.stdlib_module_names")
def test_what_runs_in_the_examined_python_needs_only_python_3_7_and_torch():
    paths = list(ROOT.glob("[cd]*/inside/**/*.py"))
    assert len(paths) > 5
    for path in paths:
        ast.parse(path.read_text(), feature_version=(3, 7))
        beside = ".".join(path.relative_to(ROOT).parent.parts) + "."
        packages = {module.partition(".")[0] for module, _ in imports_of(path, ROOT) if not module.startswith(beside)}
        assert packages <= {*sys.stdlib_module_names, "torch"}, path
