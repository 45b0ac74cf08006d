"""Which tests --quick leaves out."""

import pytest
from durations import left_out_of_quick, rounded

RECORDED = {
    "a.py": {"": 5, "long": 40, "short": 2},
    "b.py": {"": 1, "only": 60},
    "c.py": {"": 2, "middling": 9},
}
FUNCTIONS = {"a.py": {"long", "short"}, "b.py": {"only"}, "c.py": {"middling", "new", "newer"}}


@pytest.mark.parametrize(
    ("budget", "left_out"),
    [(119, set()), (118, {"long"}), (78, {"long", "middling"}), (0, {"long", "middling"})],
)
def test_the_slowest_go_but_never_a_new_test_or_the_last_of_a_file(budget, left_out):
    assert {name for _, name in left_out_of_quick(FUNCTIONS, RECORDED, budget)} == left_out


def test_brief_tests_are_recorded_with_the_shared_fixtures():
    assert rounded({"": 3.0, "a": 0.6, "b": 0.5, "c": 7.2}) == {"": 4, "c": 7}
