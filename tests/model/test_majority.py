"""Who differs from the rest."""

import pytest

from ddpdoctor.model.majority import odd_ones_out


@pytest.mark.parametrize(
    ("values", "odd"),
    [("aab", [2]), ("baaac", [0, 4]), ("aaa", []), ("ab", []), ("aabb", []), ("aabc", []), ("a", []), ("", [])],
)
def test_only_a_majority_makes_the_others_odd(values, odd):
    assert odd_ones_out(dict(enumerate(values))) == odd


@pytest.mark.parametrize(("group_size", "odd"), [(3, [2]), (4, [])])
def test_members_whose_values_are_unknown_may_take_the_majority_away(group_size, odd):
    assert odd_ones_out(dict(enumerate("aab")), group_size) == odd
