"""Whether a file is the user's own code."""

import pytest

from ddpdoctor.inside.hook._ddpdoctor_whose_code import from_py_spys_text, is_users


@pytest.mark.parametrize(
    ("path", "by_its_path", "inside_the_job"),
    [
        ("/project/train.py", True, True),
        ("/env/lib/python3.11/site-packages/lightning/trainer.py", False, False),
        ("<frozen runpy>", False, False),
        ("/project/bin/train", False, True),
        ("/project/torch/utils/data.py", False, True),
        ("/opt/embedded/Lib2/threading.py", True, False),
    ],
)
def test_the_interpreters_own_folders_tell_better_than_the_path(path, by_its_path, inside_the_job):
    assert is_users(path) == by_its_path
    assert is_users(path, ["/opt/embedded/Lib2"]) == inside_the_job


@pytest.mark.parametrize(("path", "expected"), [("train.py", True), ("threading.py", False), ("tqdm/std.py", False)])
def test_in_py_spys_text_only_the_name_tells(path, expected):
    assert is_users(from_py_spys_text(path)) == expected
