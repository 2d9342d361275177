import json
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ddpdoctor import Shell
from tests.lab.doctor import DOCTOR, run
from tests.lab.windows import windows_path

AWKWARD = [
    "two words",
    "it's",
    'say "hi"',
    "$(id) `id` $HOME",
    "%PATH%",
    "a&b|c>d^e",
    "C:\\dir name\\",
    "a,b;c=d",
    "(x)",
    "a!b !!",
    "two\nlines\\\n\\!",
    "~ * {a,b}",
    "=1",
    "%self",
    "",
]
SHOW = "import json, os, sys; print(json.dumps([os.environ.get('V'), sys.argv[1:]]))"


UNIX_SHELLS = ["sh", *(pytest.param(name, marks=pytest.mark.lab) for name in ("csh", "tcsh", "fish"))]


def paste(shell, *lines, home=None):
    """Run the lines in the real shell, and return what they print."""
    env = {"LC_ALL": "C.UTF-8", **({"HOME": home, "XDG_CONFIG_HOME": home, "SHELL": shell} if home else {})}
    done = run([shell], env, stdin="\n".join([*lines, ""]).encode())
    assert done.err == ""
    return done.out


def show(shell, *words):
    return Shell(shell).command(sys.executable, "-S", "-c", SHOW, *words)


@pytest.mark.parametrize("shell", UNIX_SHELLS)
@settings(max_examples=5)
@given(st.lists(st.text(st.characters(blacklist_categories=["Cs", "Co", "Cn"], blacklist_characters="\0")), max_size=5))
@example(AWKWARD)
def test_a_value_arrives_unchanged(shell, values):
    lines = [line for value in values for line in (Shell(shell).set_variable("V", value), show(shell, value))]
    assert [json.loads(line) for line in paste(shell, *lines).splitlines()] == [[value, [value]] for value in values]


@pytest.mark.parametrize("shell", UNIX_SHELLS)
def test_a_variable_is_unset_and_a_limit_is_set(shell):
    lines = [Shell(shell).set_variable("V", "1"), Shell(shell).set_variable("V", None), Shell(shell).ulimit("-n", "99")]
    lines.append(Shell(shell).ulimit("-l", "0"))
    assert paste(shell, *lines, show(shell), "sh -c 'ulimit -n; ulimit -l'") == "[null, []]\n99\n0\n"


@pytest.mark.parametrize("shell", UNIX_SHELLS)
def test_a_kept_variable_reaches_the_next_shell(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", shell)
    start_up = ". ~/.bashrc" if shell == "sh" else ""
    for value in (" ".join(AWKWARD), "eth0", None):
        paste(shell, Shell(shell).keep_variable("V", value), home=tmp_path)
        assert json.loads(paste(shell, start_up, show(shell), home=tmp_path)) == [value, []]


@pytest.mark.parametrize("shell", UNIX_SHELLS)
def test_the_doctor_writes_for_the_shell_that_started_it(shell):
    check = Shell(shell).command(*DOCTOR, "--json", "--passive", "--only=network.stray-characters")
    report = json.loads(paste(shell, Shell(shell).set_variable("GLOO_SOCKET_IFNAME", "lo "), check, "true"))
    assert report["findings"][0]["remedies"][0]["commands"] == [Shell(shell).set_variable("GLOO_SOCKET_IFNAME", "lo")]


@pytest.mark.parametrize(
    ("shell", "variable", "unset", "command"),
    [
        ("powershell", "$env:V = 'it''s $x'", "$env:V = $null", '& "C:\\My Env\\python.exe" -m pip "torch>=2" "a,b"'),
        ("cmd", 'set "V=it\'s $x"', 'set "V="', '"C:\\My Env\\python.exe" -m pip "torch>=2" "a,b"'),
    ],
)
def test_the_spellings_of_windows(shell, variable, unset, command):
    assert Shell(shell).set_variable("V", "it's $x") == variable
    assert Shell(shell).set_variable("V", None) == unset
    assert Shell(shell).command("C:\\My Env\\python.exe", "-m", "pip", "torch>=2", "a,b") == command


@pytest.mark.parametrize("word", ["$HOME", "a`n", 'say "hi"', "a\u201db"])
def test_powershell_gets_single_quotes_around_what_it_would_expand(word):
    assert Shell("powershell").quote(word) == f"'{word}'"


@pytest.mark.lab
def test_a_value_arrives_unchanged_through_cmd(windows, tmp_path):
    """Wine's cmd has its own ideas of carets and percent signs, so values that need them are left out."""
    machine, shell = windows("1.7.1"), Shell("cmd")
    values = [value for value in AWKWARD if value and not set(value) & set('%"^!\n')]
    lines = [
        line
        for value in values
        for line in (shell.set_variable("V", value), shell.command(machine.executable, "show.py", value))
    ]
    (tmp_path / "show.py").write_text(SHOW)
    (tmp_path / "paste.bat").write_text("\r\n".join(["@echo off", *lines, ""]))
    done = machine.python(
        "-c", "import os, sys; os.system(sys.argv[1])", windows_path(tmp_path / "paste.bat"), cwd=tmp_path
    )
    assert [json.loads(line) for line in done.out.splitlines()] == [[value, [value]] for value in values]
