"""An exchange is made once for each call, whether that call is eager, traced or native."""

import contextlib

import numpy as np
import pytest

import catenary as ct
from catenary._src.base.modes import using_modes
from catenary._src.base.tracing_hooks import exchanges, tracing


class Link:
    """Notes what it is sent in a file, and adds its count of calls to that."""

    def __init__(self, path):
        self.path = str(path)

    @property
    def ledger(self):
        with open(self.path) as file:
            return [float(line) for line in file]

    def __call__(self, x):
        with open(self.path, "a") as file:
            print(float(x[0]), file=file)
        if x[0] == 13:
            raise ConnectionError("the peer has failed")
        return (x + len(self.ledger),)


@pytest.fixture
def link(tmp_path):
    return Link(tmp_path / "ledger")


@pytest.fixture(params=[False, True], ids=["nullcontext", "repeatable"], autouse=True)
def mode(request):
    with using_modes(is_repeatable=request.param):
        yield


def test_each_call_exchanges_once_through_new_shapes_and_retraces(link):
    total = np.zeros(1)

    @ct.compile
    def step(x):
        (y,) = exchanges.exchange(link, x * 2)
        total[0] += y[0]
        return y

    for i in range(40):
        x = np.full(3 if i in (7, 20, 21, 22) else 2, float(i))
        np.testing.assert_array_equal(step(x), x * 2 + i + 1)
    assert link.ledger == [2.0 * i for i in range(40)]
    assert total[0] == sum(3 * i + 1 for i in range(40))
    assert step.compilations == 2
    assert "exchange" in step.graph()


def test_equal_constant_and_unused_exchanges_are_all_made_in_order(link):
    @ct.compile
    def step(x):
        exchanges.exchange(link, np.tanh(np.tanh(x * 0).cumsum()) + 5)
        exchanges.exchange(link, np.ones(1))
        return exchanges.exchange(link, np.ones(1))[0]

    assert [step(np.ones(2))[0] for _ in range(5)] == [4, 7, 10, 13, 16]
    assert link.ledger == [5, 1, 1] * 5
    assert step.compilations == 1


@pytest.mark.parametrize("rare", range(6))
def test_a_check_that_fails_before_it_sends_the_eager_value(link, rare):
    @ct.compile
    def step(x):
        return exchanges.exchange(link, x if tracing.expect(x[0] > 0) else x * 100)[0]

    values = [-1.0 if i == rare else 1.0 for i in range(7)]
    sent = [1 if x > 0 else -100 for x in values]
    assert [step(np.array([x]))[0] for x in values] == [x + i + 1 for i, x in enumerate(sent)]
    assert link.ledger == sent


@pytest.mark.parametrize("rare", range(6))
def test_a_check_that_fails_between_two_repeats_neither(link, rare):
    @ct.compile
    def step(x):
        (y,) = exchanges.exchange(link, x)
        if not tracing.expect(y[0] > 0):
            y = y * 0
        return exchanges.exchange(link, y + 100)[0], ct.random.uniform(0, 1, 1)

    draws = [step(np.array([-50.0 if i == rare else 0.5]))[1][0] for i in range(7)]
    pairs = [(-50, 100) if i == rare else (0.5, 101.5 + 2 * i) for i in range(7)]
    assert link.ledger == [x for pair in pairs for x in pair]
    np.random.seed(0)
    assert draws == [ct.random.uniform(0, 1, 1)[0] for _ in range(7)]


def test_an_error_that_only_the_made_up_result_gives_is_not_raised(link):
    @ct.compile
    def step(x):
        (y,) = exchanges.exchange(link, x)
        if not tracing.expect(y[0] > 0):
            raise ValueError("not positive")
        return y

    assert [step(np.zeros(1))[0] for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.parametrize("rare", range(5))
def test_an_exchange_that_raises_is_not_tried_again(link, rare):
    step = ct.compile(lambda x: exchanges.exchange(link, x))
    for _ in range(rare):
        step(np.ones(1))
    with pytest.raises(ConnectionError):
        step(np.array([13.0]))
    assert step(np.ones(1))[0] == rare + 3
    assert link.ledger == [1] * rare + [13, 1]


def test_a_branch_on_the_result_is_refused_even_if_a_constant_was_sent(link):
    step = ct.compile(lambda: bool(exchanges.exchange(link, np.ones(1))[0][0] > 3))
    with pytest.raises(ct.CompileError, match="branches"):
        step(), step()


def test_communication_with_no_native_form_keeps_its_place(link):
    @ct.compile
    def step(x):
        exchanges.exchange(link, x)
        with contextlib.suppress(Exception):
            exchanges.leave_trace()
        link(np.array([7.0]))

    for _ in range(4):
        step(np.ones(1))
    assert link.ledger == [1, 7] * 4


def test_last_tasks_follow_the_whole_step_and_see_its_state(link):
    state = np.zeros(1)

    @ct.compile
    def step(x):
        exchanges.after_step(link, state)
        state[...] = exchanges.exchange(link, x)[0]

    for _ in range(5):
        step(np.zeros(1))
    assert link.ledger == [0, 1, 0, 3, 0, 5, 0, 7, 0, 9]
