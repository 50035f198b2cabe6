import multiprocessing
import operator
import signal
import time

import pytest
from workers import in_workers

from curv import CurvError


def test_results_keep_their_order():
    assert list(in_workers(operator.neg, range(5), 2)) == [0, -1, -2, -3, -4]


def test_a_killed_worker_is_an_error():
    with pytest.raises(CurvError, match="a worker was killed"):
        list(in_workers(signal.raise_signal, [signal.SIGKILL], 2))


def test_an_error_ends_the_other_workers():
    before = multiprocessing.active_children()
    with pytest.raises(ValueError, match="non-negative"):
        list(in_workers(time.sleep, [-1, 3600, 3600], 2))
    assert multiprocessing.active_children() == before
