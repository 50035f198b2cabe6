"""Which findings are shown, and in which order."""

import pytest

from curv._checks import Finding, run_checks
from curv._checks.registry import CHECKS, NAMES, description, in_order
from curv._logs.history import History


def shown(**steps):
    findings = [Finding("", "", "", step, check=name.replace("_", "-")) for name, step in steps.items()]
    return [finding.check for finding in in_order(findings)]


def test_a_cause_hides_its_effects_and_theirs():
    assert shown(blow_up=0, no_gradient=3, rate_too_high=None, input_scale=0) == ["input-scale"]
    assert shown(blow_up=24, bad_example=24, sorted_data=25) == ["sorted-data"]


def test_independent_findings_are_all_shown_with_the_script_first():
    assert shown(sorted_data=0, squashed_logits=9) == ["squashed-logits", "sorted-data"]


def test_an_event_explains_only_what_follows_it():
    assert shown(blow_up=50, no_gradient=0) == ["no-gradient", "blow-up"]
    assert shown(blow_up=50, no_gradient=51, rate_too_low=0) == ["blow-up"]


def test_the_rate_is_blamed_only_for_an_early_blow_up():
    assert shown(blow_up=2, rate_too_high=None) == ["rate-too-high", "blow-up"]
    assert shown(blow_up=200, rate_too_high=None) == ["blow-up"]


def test_the_cause_of_a_lost_run_is_reported_at_once():
    (found,) = in_order(
        [Finding("", "", "", 3, check="blow-up", is_certain=True), Finding("", "", "", check="bad-init")]
    )
    assert found.check == "bad-init" and found.is_certain


def test_an_ignored_check_is_in_no_part_of_the_result():
    assert "blow-up" in run_checks(History({})).not_checked
    results = run_checks(History({}), ignore=["blow-up"])
    assert "blow-up" not in {*results.clean, *results.not_checked}


def test_a_check_that_fails_is_not_checked(monkeypatch):
    monkeypatch.setitem(CHECKS, "blow-up", lambda history: 1 / 0)
    assert "ZeroDivisionError" in run_checks(History({})).not_checked["blow-up"]


@pytest.mark.parametrize("name", NAMES)
def test_each_check_shows_the_bad_and_the_good_code(name):
    assert "# bad" in description(name) and "# good" in description(name)
