import pytest

from curv import CurvError
from curv._files import check_version


def test_the_current_version_and_older_ones_are_accepted_and_a_newer_one_asks_for_an_upgrade():
    check_version(1, 2, "a.json")
    check_version(2, 2, "a.json")
    with pytest.raises(CurvError, match=r"a\.json has format version 3.*upgrade curv"):
        check_version(3, 2, "a.json")


@pytest.mark.parametrize("found", [None, "1", 1.0, True, 0, [1]])
def test_anything_but_a_positive_integer_means_a_damaged_file(found):
    with pytest.raises(CurvError, match=r"a\.json is damaged"):
        check_version(found, 2, "a.json")
