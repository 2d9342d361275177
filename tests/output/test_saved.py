import gzip
import json

import jsonschema
import pytest

from ddpdoctor import UsageError
from ddpdoctor.model.serialize import to_json
from ddpdoctor.output.read import MAX_BYTES, read_report
from ddpdoctor.output.schema import report_schema
from tests.lab.doctor import ROOT, doctor

FORMAT_1 = ROOT / "tests/released/reports/windows-torch-1.7.1.json"
TEXT = FORMAT_1.read_text()
EXAMPLES = sorted(set((ROOT / "reports").glob("*.json")) - {ROOT / "reports/schema.json"})


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(contains, whole, part)) if isinstance(part, list) else whole == part


@pytest.mark.parametrize("path", sorted(FORMAT_1.parent.glob("[!s]*.json")), ids=lambda path: path.name)
def test_the_model_holds_all_of_a_format_1_report(path):
    report, _ = read_report(str(path))
    assert contains(to_json(report), json.loads(path.read_text()))


def test_a_format_1_report_shows_its_proof():
    assert "tried here" in doctor("show", FORMAT_1, "-v").out


def test_the_committed_schema_is_the_printed_one():
    assert json.loads(doctor("schema").out) == json.loads((ROOT / "reports/schema.json").read_text())


@pytest.mark.parametrize("path", [FORMAT_1, *EXAMPLES], ids=lambda path: path.name)
def test_the_examples_fit_the_schema(path):
    jsonschema.validate(json.loads(path.read_text()), report_schema())


@pytest.mark.parametrize("wrong", [{"verdict": "fine"}, {"findings": [{"code": 1}]}, {"tool": []}, {"checks": {}}])
def test_the_schema_rejects_what_the_reader_does(wrong, tmp_path):
    (tmp_path / "report").write_bytes(changed(**wrong))
    with pytest.raises(UsageError, match=f"not a ddpdoctor report: .*{next(iter(wrong))}"):
        read_report(str(tmp_path / "report"))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(changed(**wrong)), report_schema())


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        f"It fails, voilà {{sic}}:\n\n```json\n{TEXT}```\nThanks".encode("cp1252"),
        "".join(f"> {line}\n" for line in TEXT.splitlines()).encode(),
        TEXT.replace("\n  ", "\n\u00a0\u00a0").encode(),
        f'W1225 torchrun: a warning\n{{"message": 1}}\n{TEXT}\nChildFailedError'.encode(),
        json.dumps(json.loads(TEXT), sort_keys=True).encode(),
    ],
    ids=["bom", "utf-16", "no-bom", "fence", "quoted", "no-break-spaces", "among-logs", "one-line"],
)
def test_a_report_that_was_saved_again_opens(tmp_path, data):
    (tmp_path / "report").write_bytes(data)
    assert read_report(str(tmp_path / "report"))[1] == json.loads(TEXT)


def changed(**keys):
    return json.dumps({**json.loads(TEXT), **keys}).encode()


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"", "is empty"),
        (TEXT[:2000].encode(), "cut short"),
        (b'{"name": "package"}', "not a ddpdoctor report"),
        (bytes(range(256)), "not a ddpdoctor report"),
        (b"## ddpdoctor: Ready.", "the JSON one"),
        (changed(schema_version=2), "format 2"),
        (changed(findings=[{"code": 1}]), r"findings\[0\].code is not"),
        (changed(facts={"a": json.loads("[" * 70 + "]" * 70)}), "nested deeper"),
        (b'{"schema_version": 1, "a": ' + b"[" * 1_000_000, "nested deeper"),
        (b" " * (MAX_BYTES + 1), "larger than"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_anything_else_is_refused_by_its_cause(tmp_path, data, named):
    (tmp_path / "report").write_bytes(data)
    with pytest.raises(UsageError, match=named):
        read_report(str(tmp_path / "report"))


def test_unknown_keys_are_kept():
    document = json.loads(changed(from_the_future={"a": [1]}))
    document["findings"][0]["link"] = "x"
    assert doctor("show", "-", "--json", "--no-redact", stdin=json.dumps(document).encode()).report == document


def test_diff_puts_the_outcome_and_the_versions_first():
    found = json.loads(doctor("diff", ROOT / "reports/healthy.json", FORMAT_1, "--json").out)["differences"]
    assert [each["what"] for each in found[:2]] == ["verdict", "rendezvous-handler-missing"]
    assert list(dict.fromkeys(each["group"] for each in found)) == ["Outcome", "Versions and settings", "Other facts"]
    assert "don't differ" in doctor("diff", FORMAT_1, FORMAT_1).out


def with_prefix(layout):
    return "".join(layout.format(*each) for each in enumerate(TEXT.splitlines(keepends=True), 1))


@pytest.mark.parametrize(
    "data",
    [
        with_prefix("0: {1}1: another rank's line\n").encode(),
        with_prefix("[pod/job-0/pytorch] {1}").encode(),
        with_prefix("2025-03-01T10:00:00.{0:09}Z {1}").encode(),
        with_prefix("{0:6}\t{1}").encode(),
        gzip.compress(TEXT.encode()),
        ('{"level": "info"}\n' + json.dumps(json.loads(TEXT), indent=2, sort_keys=True)).encode(),
    ],
    ids=["srun -l", "kubectl --prefix", "kubectl --timestamps", "cat -n", "gzip", "sorted keys after other JSON"],
)
def test_a_report_with_prefixes_or_in_an_archive_opens(tmp_path, data):
    (tmp_path / "report").write_bytes(data)
    assert read_report(str(tmp_path / "report"))[1] == json.loads(TEXT)


@pytest.mark.parametrize(
    ("data", "said"),
    [(gzip.compress(TEXT.encode())[:-99], "cut short"), (gzip.compress(b" " * (MAX_BYTES + 9), 1), "larger than")],
    ids=["cut short", "too large"],
)
def test_a_bad_archive_is_refused_by_its_cause(tmp_path, data, said):
    (tmp_path / "report").write_bytes(data)
    with pytest.raises(UsageError, match=said):
        read_report(str(tmp_path / "report"))
