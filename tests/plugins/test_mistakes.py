"""A plug-in that is missing or mistaken never leaves the verdict `ready`."""

import io
import json
import shutil
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

from ddpdoctor import Problem, Signature
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.ranks.explain import explain_files
from tests.lab.doctor import ROOT, doctor, examine, run
from tests.lab.plugins import PRELUDE, install_plugin

QUICK = "--only=network.init-method,site"


def examine_with(folder, source, *arguments):
    env = install_plugin(folder, {"site_plugin.py": PRELUDE + textwrap.dedent(source)})
    return examine(*arguments, env=env)


def detail_of(run, check_id):
    return next(check["detail"] for check in run.report["checks"] if check["id"] == check_id)


def test_the_built_in_plug_in_is_valid():
    catalog = Catalog.installed()
    assert catalog.failures == []
    for problem in catalog.of(Problem):
        problem.validate()


@pytest.mark.parametrize("command", [["--backend=nccl"], ["explain", __file__], ["scan", __file__]])
def test_a_copy_without_its_entry_point_is_incomplete(tmp_path, command):
    shutil.copytree(ROOT / "ddpdoctor", tmp_path / "ddpdoctor")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "ddpdoctor" not in entry.name:
            (tmp_path / entry.name).symlink_to(entry)
    done = run([sys.executable, "-S", "-m", "ddpdoctor", *command, "--json"], {"PYTHONPATH": tmp_path}, cwd=tmp_path)
    assert done.report["verdict"] == "incomplete"
    assert done.exit_code == 3
    assert "not installed" in detail_of(done, "plugin.builtin")


def test_sub_packages_are_loaded_but_not_inside_or_private_modules(tmp_path):
    fires = '@check("site.deep")\ndef deep(facts):\n    yield ODD.error("from below")\n'
    files = {
        "site_plugin/__init__.py": "",
        "site_plugin/disks/__init__.py": "",
        "site_plugin/disks/scratch.py": PRELUDE + fires,
        "site_plugin/disks/_child.py": "raise SystemExit",
        "site_plugin/inside/__init__.py": "raise SystemExit",
    }
    done = examine(QUICK, env=install_plugin(tmp_path, files))
    assert done.codes == ["site-odd"]
    assert "crashed" not in {check["status"] for check in done.report["checks"]}


@pytest.mark.parametrize(
    ("source", "crashed", "detail"),
    [
        ('@check("site.typo")\ndef typo(facts):\n    facts.hots', "site.typo", "did you mean host?"),
        ('@check("site.no-probe")\ndef reads(facts):\n    facts[Site]', "site.no-probe", "no section 'site'"),
        ('@check("site.level")\ndef level(facts):\n    yield ODD.finding("eror", "")', "site.level", "'eror'"),
        ('@check("site.far", scope="clustr")\ndef far(facts): pass', "plugin.site", "'clustr'"),
        ("@check\ndef bare(facts): pass", "plugin.site", "@check takes an id"),
        ("@probe\ndef bare(context): pass", "plugin.site", "@probe takes the Section class"),
        ('BAD = Problem("site-bad", "", signatures=[Signature("(")])', "plugin.site", "unterminated"),
        ('BAD = Problem("site-bad", "", signatures=[Signature("a|")])', "plugin.site", "matches any text"),
        ('BAD = Problem("site-bad", "", signatures="disk full")', "plugin.site", "have to be lists"),
        ("Site.summary = lambda self: 1 / 0\nlook = probe(Site)(lambda context: Site())", "site", "ZeroDivisionError"),
        ("Site.tested = lambda self: [1]\nlook = probe(Site)(lambda context: Site())", "site", "have to give text"),
    ],
)
def test_a_mistake_is_a_crash_that_names_it(tmp_path, source, crashed, detail):
    only = "--only=network.init-method" if crashed == "plugin.site" else QUICK
    done = examine_with(tmp_path, source, only)
    assert done.exit_code == 3
    assert done.status(crashed) == "crashed"
    assert detail in detail_of(done, crashed)
    assert done.status("network.init-method") == "passed"


def test_a_section_that_may_be_absent_or_an_effect_that_is_not_installed_is_no_crash(tmp_path):
    source = """
        CAUSE = Problem("site-cause", "", explains=["other-sites-code"])

        @check("site.optional")
        def optional(facts):
            assert facts.get(Site) is None
    """
    done = examine_with(tmp_path, source, QUICK)
    assert done.exit_code == 0
    assert detail_of(done, "explains.site-cause") == "there is no problem other-sites-code"


def test_a_plug_in_that_hangs_at_import_crashes_by_the_deadline(tmp_path):
    done = examine_with(tmp_path, "time.sleep(600)", "--only=network.init-method", "--timeout=2")
    assert done.exit_code == 3
    assert detail_of(done, "plugin.site") == "TimeoutError: it did not finish loading within 2 s"
    assert done.status("network.init-method") == "passed"


def test_an_error_while_proving_is_a_crash_and_loses_no_finding(tmp_path):
    source = """
        @check("trial.site")
        def judges_trials(facts):
            if facts[Trial].change:
                raise KeyError("oops")
    """
    env = install_plugin(tmp_path, {"site_plugin.py": PRELUDE + textwrap.dedent(source)})
    done = examine("--backend=nccl", "--init-method=tcp:127.0.0.1:29876", env=env)
    assert "malformed-init-method" in done.errors
    assert "oops" in detail_of(done, "examination.node")


def test_a_scan_rule_that_reads_a_section_that_does_not_exist_crashes(tmp_path):
    source = """
        from ddpdoctor.scan import scan_rule

        @scan_rule("scan.site", probes=["hots"])
        def rule(source, case):
            return case.facts.hots
    """
    env = install_plugin(tmp_path, {"site_plugin.py": PRELUDE + textwrap.dedent(source)})
    done = doctor("scan", tmp_path / "site_plugin.py", "--json", env=env)
    assert done.exit_code == 3
    assert done.status("scan.site") == "crashed"


NOISY = """
    import atexit

    print("at import")
    atexit.register(print, "at exit")
    os.system("echo from a child")

    @check("site.noisy")
    def noisy(facts):
        print("in a check")
        os.write(1, b"from native code")
"""


@pytest.mark.parametrize(
    "command", [[QUICK], ["explain", __file__], ["scan", __file__], ["list"], ["run", QUICK, "--dry-run"]]
)
def test_what_a_plug_in_prints_goes_to_stderr_and_json_stands_alone(tmp_path, command):
    env = install_plugin(tmp_path, {"site_plugin.py": PRELUDE + textwrap.dedent(NOISY)})
    job = ["--", sys.executable] if command[0] == "run" else []
    done = doctor(*command, "--json", *job, env=env)
    assert "checks" in json.loads(done.out)
    assert "at import" in done.err


@pytest.mark.parametrize("scope", ["run", "ranks"])
def test_a_probe_that_would_never_run_is_refused(tmp_path, scope):
    source = f"{PRELUDE}\n@probe(Site, scope={scope!r})\ndef look(context):\n    return Site()\n"
    listed = doctor("list", "--json", env=install_plugin(tmp_path, {"site_plugin.py": source}))
    assert "would never run" in json.loads(listed.out)["crashed"]["plugin.site"]


@pytest.mark.parametrize("space", [r"\s+", r"\s", r"\s*", r"\ ", "[ ]+", r"[ \t]+", r"\s{1,3}", " "])
def test_a_signature_matches_however_it_spells_a_space(space):
    problem = Problem("quota", "Quota", signatures=[Signature(f"lustre{space}quota{space}hit", "lustre quota hit")])
    problem.validate()
    catalog = Catalog()
    catalog.add([problem])
    report = explain_files([("log", io.BytesIO(b"OSError: Lustre quota hit\n"))], catalog)
    assert [finding.code for finding in report.findings] == ["quota"]


def test_a_signature_that_misses_its_own_example_is_refused():
    problem = Problem("quota", "Quota", signatures=[Signature(r"lustre\W+quota", "lustre quota hit")])
    with pytest.raises(ValueError, match="its own example"):
        problem.validate()
