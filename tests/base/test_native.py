"""Kernels give results equal to NumPy's, whenever they turn native."""

import concurrent.futures
import copy
import multiprocessing
import sys
import weakref

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import native


@pytest.fixture
def impatient(monkeypatch):
    """Every call is native, however small. Gives a count of the signatures that have code."""
    for name in "LARGE", "BREAK_EVEN", "LEAST_CALLS":
        monkeypatch.setattr(native, name, 0)
    monkeypatch.setattr(native, "_entries", type(native._entries)())
    monkeypatch.delenv("CATENARY_COMPILE", raising=False)
    return lambda: sum(entry.code is not None for entry in native._entries.values())


def in_numpy(monkeypatch, function, *args):
    with monkeypatch.context() as patch:
        patch.setenv("CATENARY_COMPILE", "0")
        return function(*args)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert (a.dtype, a.strides) == (b.dtype, b.strides)
        np.testing.assert_array_equal(a, b)


@native.kernel
def affine(x, y, rate):
    x += rate * y
    return x * y - y / 4


def pair(n=37, dtype="f"):
    return list(np.random.default_rng(n).normal(size=(2, n)).astype(dtype))


@pytest.mark.parametrize("dtype", "fd")
def test_products_are_rounded_before_they_are_added(impatient, dtype):
    ours, theirs = pair(1001, dtype), pair(1001, dtype)
    for rate in 0.3, -7.1, 1e-44:
        expected = affine.__wrapped__(*theirs, rate)
        assert_same([affine(*ours, rate), *ours], [expected, *theirs])
    assert impatient() == 1


W = np.random.default_rng(0).normal(size=(4, 3, 3, 2))
WINDOWED = {
    "strided convolution": lambda x: F.convolution_2d(x, W, stride=(2, 1), pad=1),
    "dilated convolution": lambda x: F.convolution_2d(x, W, stride=2, pad=2, dilate=(2, 3)),
    "overlapping maxima": lambda x: F.max_pooling_2d(x, 3, 2, pad=1),
    "maxima": lambda x: F.max_pooling_2d(x, 2, 1),
    "means": lambda x: F.average_pooling_2d(x, 3, 1),
}


@pytest.mark.parametrize("name", WINDOWED)
def test_windows_and_their_gradients(impatient, monkeypatch, name):
    random = np.random.default_rng(1)
    x = random.normal(size=(5, 9, 7, 3)).round(1).astype("f").transpose(0, 3, 1, 2)  # with ties
    x[0, 0, 2, 2], x[1, 1, 0, 0] = np.nan, -np.inf

    @np.errstate(invalid="ignore")
    def run():
        v = ct.Variable(x)
        y = WINDOWED[name](v)
        seed = np.sin(np.arange(y.size, dtype="f")).reshape(y.shape)
        return y.array, ct.grad([y], [v], [seed])[0].array

    assert_same(run(), in_numpy(monkeypatch, run))
    assert impatient() >= 2


OPTIMIZERS = [
    kind
    for kind in map(vars(ct.optimizers).get, ct.optimizers.__all__)
    if isinstance(kind, type) and issubclass(kind, ct.GradientMethod)
]


def trained(kind, dtype="f"):
    random = np.random.default_rng(2)
    link = ct.Link()
    with link.init_scope():
        link.W = ct.Parameter(random.normal(size=(7, 11)).astype(dtype))
    optimizer = kind().setup(link)
    for step in range(6):
        link.W.grad = (random.normal(size=(7, 11)) * 10.0 ** (step - 3)).astype(dtype)
        optimizer.update()
        for name, value in optimizer.hyperparam.get_dict().items():
            if step == 1 and type(value) is float:
                setattr(optimizer.hyperparam, name, value * 0.9)
            if step == 2 and name == "weight_decay_rate":  # the rules branch on this one
                optimizer.weight_decay_rate = 0.1
    return [link.W.array, *link.W.update_rule.state.values()]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_optimizer(impatient, monkeypatch, kind):
    assert_same(trained(kind), in_numpy(monkeypatch, trained, kind))
    assert impatient()


def test_a_users_subclass_of_a_rule_runs_its_python_each_time(impatient):
    calls = []

    class Counting(type(ct.optimizers.SGD().create_update_rule())):
        def update_core_cpu(self, param):
            calls.append(self.t)
            super().update_core_cpu(param)

    class Optimizer(ct.optimizers.SGD):
        def create_update_rule(self):
            return Counting(self.hyperparam)

    trained(Optimizer)
    assert calls == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x, y: (x, x),
        lambda x, y: (x[1:], x[:-1]),
        lambda x, y: (x[::2], y[::2]),
        lambda x, y: (x.astype("e"), y.astype("e")),
        lambda x, y: (x, y.view(np.ma.MaskedArray)),
    ],
)
def test_unusual_arrays(impatient, arrange):
    ours, theirs = arrange(*pair()), arrange(*pair())
    assert_same([affine(*ours, 2.0), *ours], [affine.__wrapped__(*theirs, 2.0), *theirs])


def test_a_result_keeps_the_strides_that_numpy_gives_it(impatient, monkeypatch):
    monkeypatch.setattr(native, "LEAST_CALLS", 1)
    x, y = (array.reshape(4, 9).T for array in pair(36))
    assert all(affine(x, y, 1.0).flags.f_contiguous for _ in range(3))


def test_errors_are_numpys(impatient):
    x, y = pair()
    affine(x, y, 1.0)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        affine(x, np.full_like(y, 1e38), 10.0)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        affine(x, y, 1.0)


@pytest.mark.parametrize("function", [np.exp, np.sum, lambda x: x if x[0] > 0 else -x])
def test_what_native_code_cannot_repeat_is_left_to_numpy(impatient, function):
    for x in pair():
        assert_same([native.kernel(function)(x)], [function(x)])
    assert not impatient()


def ran_natively(function):
    """`function` as a reordering kernel, which tells whether a call was native."""
    in_python = []

    def watched(*args):
        in_python.append(modes.trace is None)
        return function(*args)

    kernel = native.reordering_kernel(watched, 1)

    def call(*args):
        in_python.clear()
        expected = function(*copy.deepcopy(args))
        np.testing.assert_allclose(kernel(*args), expected, rtol=1e-5)
        return not any(in_python)

    return call


def test_a_reordering_kernel_is_native_again_straight_after_it_declined(impatient):
    def scale(x, y):
        x *= 2
        return x + y

    call, (x, y) = ran_natively(scale), pair()
    assert [call(x, y), call(x, x), call(x, y), call(x, x), call(x, y)] == [1, 0, 1, 0, 1]


def test_a_reordering_kernel_is_native_for_each_value_of_a_number_that_it_branches_on(impatient):
    call = ran_natively(lambda x, sign: x.cumsum() if sign > 0 else -x)
    assert all(call(pair()[0] ** 2, sign) for sign in (1, -1, 1, -1, -1))


def test_a_reordering_kernel_is_refused_only_for_the_numbers_that_it_cannot_be_traced_with(
    impatient,
):
    call = ran_natively(lambda x, sign: x * 2 if sign > 0 or x[0] > 0 else -x)
    assert [call(pair()[0], sign) for sign in (-1, 1, -1, -1, 1)] == [0, 1, 0, 0, 1]


def test_a_setting_that_can_change_in_place_is_not_frozen(impatient):
    class Rate:
        value = 1.0

    rate, scaled = Rate(), native.kernel(lambda x, rate: x * rate.value)
    for rate.value in 2.0, 3.0:
        assert scaled(np.ones(3), rate)[0] == rate.value


def test_numpy_serves_where_llvm_cannot_be_loaded(impatient, monkeypatch):
    monkeypatch.setitem(sys.modules, "catenary._src.compiler.kernel", None)
    assert_same([affine(*pair(), 2.0)], [affine.__wrapped__(*pair(), 2.0)])
    assert not impatient()


def test_only_large_shapes_that_recur_are_compiled(monkeypatch):
    monkeypatch.setattr(native, "_entries", type(native._entries)())
    monkeypatch.delenv("CATENARY_COMPILE", raising=False)
    small, large = pair(100), np.zeros((2, 2**20), "f")
    for n in range(20):
        affine(*small, 0.0), affine(*large[:, n:], 0.0)
    assert not any(entry.code for entry in native._entries.values())
    for _ in range(native.LEAST_CALLS):
        affine(*large, 0.0)
    assert sum(bool(entry.code) for entry in native._entries.values()) == 1


def test_the_cache_is_bounded_and_keeps_no_array(impatient, monkeypatch):
    monkeypatch.setattr(native, "MAX_ENTRIES", 2)
    for n in 3, 4, 5:
        x, y = (array.copy() for array in pair(n))
        references = list(map(weakref.ref, [x, y, affine(x, y, 1.0)]))
        del x, y
        assert not any(reference() is not None for reference in references)
    assert impatient() == 2
    monkeypatch.setattr(native, "MAX_BYTES", -1)
    affine(*pair(6), 1.0)
    assert impatient() == 1


def repeated(rate):
    ours = pair(50_000)
    theirs = copy.deepcopy(ours)
    for _ in range(20):
        assert_same([affine(*ours, rate)], [affine.__wrapped__(*theirs, rate)])


def test_threads_share_a_kernel(impatient):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(repeated, [0.1, 0.2, 0.3, 0.4]))
    assert impatient() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_child_does_not_wait_for_its_parents_threads(impatient):
    repeated(0.1)
    (entry,) = native._entries.values()
    child = multiprocessing.get_context("fork").Process(target=repeated, args=[0.2], daemon=True)
    with native._lock, entry.code._lock:
        child.start()
    child.join(60)
    assert child.exitcode == 0
