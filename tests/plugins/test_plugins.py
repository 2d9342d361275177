"""Other people's plug-ins, loaded through the entry-point group by the real command."""

import textwrap

import pytest

from ddpdoctor.cli.main import COMMANDS
from tests.lab.doctor import doctor, examine
from tests.lab.plugins import PRELUDE, install_plugin


@pytest.fixture
def with_plugin(tmp_path):
    def examine_with(source, *arguments, prelude=PRELUDE):
        env = install_plugin(tmp_path, {"site_plugin.py": prelude + textwrap.dedent(source)})
        return examine("--only=network.init-method", *arguments, env=env)

    return examine_with


def test_what_hangs_raises_or_waits_for_itself_has_crashed_and_the_rest_goes_on(with_plugin):
    run = with_plugin(
        """
        @probe(Site, timeout=0.3)
        def stuck(context):
            time.sleep(600)

        @check("site.reads")
        def reads(facts):
            yield ODD.error(str(facts.site.value))

        @check("site.raises")
        def raises(facts):
            raise SystemExit("no [bold]good")

        @check("site.circular", needs="site.circular")
        def circular(facts):
            return []

        @check("site.after", needs="site.raises")
        def after(facts):
            yield ODD.error("never")
        """,
        "--only=site",
    )
    results = {check["id"]: (check["status"], check["detail"]) for check in run.report["checks"]}
    assert (run.exit_code, run.report["verdict"]) == (3, "incomplete")
    assert results["site"] == ("crashed", "no answer within 0.3 s")
    assert results["site.reads"] == ("skipped", "the site probe crashed")
    assert results["site.after"] == ("skipped", "site.raises crashed")
    assert [results[id][0] for id in ("site.raises", "site.circular", "site.fine")] == ["crashed", "crashed", "passed"]


@pytest.mark.parametrize("source", ["import no_such_module", "def (", 'TWIN = Problem("nccl-not-built", "")'])
def test_a_plug_in_that_will_not_load_has_crashed(with_plugin, source):
    run = with_plugin(source)
    assert (run.exit_code, run.status("plugin.site"), run.status("network.init-method")) == (3, "crashed", "passed")


def test_a_failed_prerequisite_skips_and_an_error_outranks_a_crash(with_plugin):
    run = with_plugin(
        """
        def broken_advice(case):
            raise KeyError("oops")

        BAD = Problem("site-bad", "Bad", remedies=broken_advice)

        @check("site.first")
        def first(facts):
            yield BAD.error("it is")

        @check("site.second", needs="site.first")
        def second(facts):
            yield ODD.error("never")
        """,
        "--only=site.second",
    )
    assert (run.exit_code, run.codes, run.status("site.second"), run.status("remedies.site-bad")) == (
        1,
        ["site-bad"],
        "skipped",
        "crashed",
    )


def test_verbose_shows_the_traceback_of_a_remedy_that_raises(tmp_path):
    source = f'{PRELUDE}\nBROKEN = Problem("site-broken", "Broken", remedies=lambda case: 1 / 0)\n'
    done = doctor("info", "-v", "site-broken", env=install_plugin(tmp_path, {"site_plugin.py": source}))
    assert done.exit_code == 3
    assert "site_plugin.py" in done.err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_verbose(command):
    assert "--verbose" in doctor(command, "--help").out
