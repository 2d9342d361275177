"""A log gives the same answer in any encoding or archive, and is quoted as it was written."""

import array
import bz2
import gzip
import io
import lzma
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpdoctor import UsageError
from ddpdoctor.logs.inputs import HEAD_BYTES, Input
from ddpdoctor.util.text import decode
from tests.logs.reading import NO_NCCL, codes, explain, launcher, steps, traceback

WORDS = [
    ("cp1251", "Не удается найти указанный файл"),  # noqa: RUF001
    ("shift_jis", "指定されたファイルが見つかりません。"),
    ("gbk", "找不到数据集"),
    ("gbk", "由于目标计算机积极拒绝无法连接。"),
    ("cp1252", "données déjà lues"),
    ("cp1252", "Die angeforderte Adresse ist in diesem Kontext ungültig"),
    *((encoding, "数据 é") for encoding in ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
]
NOISE = ["\x1b[1;31mslow\x1b[0m\n", " 10%|██▏  | 1/10\r", "╭────╮\n", "\0", "\0" * 501, "\b" * 30, "🔥\n", steps(3)]


@pytest.mark.parametrize(("encoding", "words"), WORDS)
def test_the_diagnosis_is_that_of_the_clean_log(encoding, words):
    log = f"{words}\n{traceback(NO_NCCL)}{launcher()}"
    assert explain(log.encode(encoding)).findings == explain(log).findings


@pytest.mark.parametrize(("before", "after"), [(0, 0), (100, 0), (0, 100)])
@pytest.mark.parametrize(("encoding", "words"), WORDS)
def test_words_are_quoted_as_written(encoding, words, before, after):
    log = steps(before) + traceback(f"ValueError: {words}", library=None) + steps(after)
    assert f"line {before + 6}: ValueError: {words}" in explain(log.encode(encoding)).findings[0].evidence


@pytest.mark.parametrize(("encoding", "words"), WORDS)
def test_beyond_the_sample_only_a_code_pages_words_are_lost(encoding, words):
    (finding,) = explain((steps(20_000) + traceback(f"ValueError: {words}", library=None)).encode(encoding)).findings
    assert finding.code == "user-code-error"
    assert finding.evidence[-1].endswith(words) == encoding.startswith("utf")


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "gbk"])
def test_the_end_of_the_sample_cuts_no_character(encoding, shift):
    text = "x" * shift + "error: 由于目标计算机积极拒绝无法连接。\n" * (HEAD_BYTES // 30)
    assert b"".join(Input("log", io.BytesIO(text.encode(encoding))).chunks).decode() == text


DECORATIONS = st.lists(
    st.tuples(st.sampled_from([each for each in NOISE if "\0" not in each]), st.integers(1, 40)), max_size=6
).map(lambda noise: "".join(piece * times for piece, times in noise))


@given(st.sampled_from(["utf-8", "utf-16"]), DECORATIONS, st.sampled_from([words for _, words in WORDS]))
def test_colours_and_progress_bars_do_not_hide_the_encoding(encoding, decorations, words):
    log = decorations + traceback(f"ValueError: {words}")
    assert decode(log.encode(encoding)) == log


@given(st.sampled_from(["utf-16", "utf-16-le", "utf-16-be"]), DECORATIONS)
def test_colours_and_progress_bars_leave_the_diagnosis_of_utf_16(encoding, decorations):
    log = f"{decorations}\n{traceback(NO_NCCL)}"
    assert codes(log.encode(encoding)) == ["nccl-not-built"]


@given(st.sampled_from([b"\x88", b"\xe2\x96", b"\xe9", b"\xff"]), DECORATIONS)
def test_stray_bytes_leave_the_diagnosis(stray, decorations):
    log = f" 1/10\n{decorations}\n{traceback(NO_NCCL)}".encode()
    assert explain(stray + log).findings == explain(log).findings


def test_a_progress_bar_that_was_cut_spoils_only_its_own_line():
    log = " 10%|██▏  | 1/10\n" * 20 + traceback("ValueError: 数据 é")
    assert decode(b"\xe2\x96\n" + log.encode()) == f"\ufffd\n{log}"


@given(st.lists(st.tuples(st.sampled_from(NOISE), st.integers(1, 40)), max_size=8))
def test_escapes_and_nuls_leave_a_log_what_it_is(noise):
    log = "".join(piece * times for piece, times in noise) + "\n" + traceback("ValueError: 数据 é", library=None)
    assert explain(log).findings[0].evidence[-1].endswith("ValueError: 数据 é")


@pytest.mark.parametrize("seed", range(5))
def test_random_bytes_are_refused(seed):
    with pytest.raises(UsageError, match="is binary"):
        explain(bytes(random.Random(seed).choices(range(256), k=9000)))


@pytest.mark.parametrize("kind", "hiqfd")
def test_arrays_of_numbers_are_refused(kind):
    with pytest.raises(UsageError, match="is binary"):
        explain(array.array(kind, random.Random(0).choices(range(30), k=3000)).tobytes())


@pytest.mark.parametrize(
    "compress", [gzip.compress, lzma.compress, lambda data: bz2.compress(data, 1)], ids=["gzip", "xz", "bzip2"]
)
def test_a_truncated_archive_is_read_as_far_as_it_goes(compress):
    report = explain(compress((traceback(NO_NCCL) + steps(5000)).encode())[:-200])
    assert report.findings[0].code == "nccl-not-built"
    assert "the rest of node0.log, which is cut short" in report.untested


@pytest.mark.parametrize("magic", [b"\x1f\x8b\x08\0\0\0\0\0\0\0", b"BZh51AY&SY", b"\xfd7zXZ\0"])
def test_a_damaged_archive_is_refused(magic):
    with pytest.raises(UsageError, match="is a damaged archive"):
        explain(magic + b"\xff" * 99)
