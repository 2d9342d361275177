"""Python 3.8 to 3.10 may have no rich."""

import pytest

from tests.lab.doctor import ROOT, doctor


@pytest.mark.parametrize("report", ["h100.json", "windows-torch-2.4.1.json"])
def test_a_report_reads_the_same(tmp_path, report):
    (tmp_path / "rich.py").write_text("")
    show = ("show", "-v", ROOT / "reports" / report)
    with_rich, without = doctor(*show), doctor(*show, env={"PYTHONPATH": tmp_path})
    assert "Tested" in with_rich.out
    assert without.out.splitlines() == with_rich.out.splitlines()
