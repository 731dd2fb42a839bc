"""Steps with many shapes, and graphs that are long or too large."""

import warnings

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.compiler.capture import long_graphs, shapes, variants
from catenary._src.compiler.trace import dispatch
from tests.compiler.capture.twins import SETTLE, assert_same, marked_line

pytestmark = pytest.mark.filterwarnings("ignore:.*many shapes")


@pytest.fixture
def cheap(monkeypatch):
    """Compiling costs six eager calls, and is estimated early."""
    monkeypatch.setattr(shapes, "CALLS_BEFORE_ESTIMATE", 16)
    monkeypatch.setattr(shapes, "_seconds", lambda _: (1 - 1e-5, 6 - 0.15))


def test_a_few_shapes_compile_on_their_first_calls():
    step = ct.compile(lambda x: x.sum())
    for n in [*range(1, shapes.FEW_SHAPES + 1)] * 3:
        assert step(np.ones(n)) == n
    assert step.compilations == shapes.FEW_SHAPES


@pytest.mark.parametrize(
    "arguments",
    [lambda n: [np.ones(n)], lambda n: [[ct.Variable(np.ones(n))]], lambda n: [np.ones(200), n]],
    ids=["array", "nested", "size"],
)
def test_a_short_run_of_many_lengths_compiles_none(arguments):
    step = ct.compile(lambda x, n=None: F.sum(F.concat(x, 0) if type(x) is list else x[:n]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in [*range(1, 101)] * 4:
            assert step(*arguments(n)).item() == n
    assert step.compilations == 0
    assert ["many shapes" in str(each.message) for each in caught] == [True]


def test_a_step_with_a_loop_compiles_only_its_first_of_many_lengths():
    step = ct.compile(lambda xs: ct.func.scan(lambda y, x: (y + x, None), xs[0], xs)[0])
    assert [step(np.ones(n)).item() for n in range(1, 13)] == list(range(2, 14))
    assert step.compilations == 1


def test_a_recurrent_link_compiles_no_list_of_sentences_that_comes_once():
    lstm = L.NStepLSTM(1, 2, 2, 0)
    step = ct.compile(lambda xs: lstm(None, None, xs)[0])
    for n in range(2, 12):
        sentences = [np.ones((length, 2), "f") for length in (n, 1)]
        assert_same(step(sentences), step.__wrapped__(sentences))
    assert step.compilations == 0


def test_an_int_that_is_no_size_is_no_shape():
    step = ct.compile(lambda x, i: x * i if i % 2 else -x)
    for i in range(40):
        assert step(np.ones(1), i) == (i if i % 2 else -1)
    assert step.compilations == 2


@pytest.mark.usefixtures("cheap")
def test_only_a_frequent_shape_among_many_is_compiled():
    step = ct.compile(lambda x: x.sum())
    for n in range(2, 80):
        assert (step(np.ones(n)), step(np.ones(1)), step(np.ones(1))) == (n, 1, 1)
    assert step.compilations == 1
    assert "float64[1] input" in step.graph()


def test_compiling_keeps_within_its_share_and_the_tables_within_their_bounds():
    policy, rng, compiled = shapes.ShapePolicy(price=100.0), np.random.default_rng(0), 0
    for calls, key in enumerate(map(str, rng.zipf(1.2, 40_000)), 1):
        is_new = key not in policy.native
        compiled += policy.choose(key) is shapes.Choice.NATIVE and is_new and bool(policy.calls)
        assert compiled * policy.price <= shapes.COMPILE_SHARE * calls
    assert {"1", "2", "3"} <= policy.native.keys()
    assert len(policy.counts) <= shapes.MAX_COUNTED and len(policy.native) <= shapes.MAX_NATIVE


def trainer_of(out, updates):
    """A run in which half of the sequences have one length, and the others have 30."""
    np.random.seed(0)
    lengths = [2 if i % 2 else 3 + i // 2 for i in range(60)]
    data = [np.random.randn(n, 8).astype("f") for n in lengths]
    model = L.Linear(8, 8)
    updater = ct.training.StandardUpdater(
        ct.iterators.SerialIterator(data, 1, shuffle=False),
        ct.optimizers.Adam(0.1).setup(model),
        loss_func=lambda x: F.mean(F.tanh(model(x[0])) ** 2),
        compile=True,
    )
    return ct.training.Trainer(updater, (updates, "iteration"), out), model


@pytest.mark.usefixtures("cheap")
@pytest.mark.parametrize("stop", [3, 30, 70])
def test_a_resumed_run_of_many_shapes_repeats_to_the_bit(tmp_path, stop):
    (whole, expected), (first, _) = trainer_of(tmp_path, 90), trainer_of(tmp_path, stop)
    whole.run()
    assert whole.updater._compiled.compilations == 1
    first.run()
    ct.serializers.save_npz(tmp_path / "snapshot", first)
    resumed, model = trainer_of(tmp_path, 90)
    ct.serializers.load_npz(tmp_path / "snapshot", resumed)
    resumed.run()
    assert_same(model.W, expected.W)


def unrolled(x):
    for _ in range(50):
        x = np.tanh(x) + 1  # here
    return x


def test_a_graph_past_the_limit_runs_eagerly_and_says_so(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_NODES", 60)
    step = ct.compile(unrolled)
    with pytest.warns(ct.CompileWarning, match=marked_line(unrolled) + ".* 60 array.*scan") as seen:
        for i in range(SETTLE):
            assert step(np.full(1, i)) == unrolled(np.full(1, i))
    assert (len(seen), step.compilations) == (1, 0)


@pytest.mark.parametrize(("steps", "is_native"), [(1000, False), (700, True)])
def test_a_trace_stops_early_if_it_is_sure_to_pass_the_limit(monkeypatch, steps, is_native):
    monkeypatch.setattr(dispatch, "MAX_NODES", 800)
    monkeypatch.setattr(long_graphs, "has_other_threads", lambda: False)
    sizes, trace = [], variants.trace

    def measured(*args):
        sizes.append(len((traced := trace(*args)).recording.lines))
        return traced

    monkeypatch.setattr(variants, "trace", measured)

    @ct.compile
    def step(x):
        x = ct.Variable(x)
        for _ in range(steps):
            x = -x
        return x

    with warnings.catch_warnings(action="ignore"):
        assert [step(np.ones(1)).item() for _ in range(3)] == [1] * 3
    assert step.compilations == is_native
    assert sizes[0] >= steps if is_native else sizes[0] < 100


@pytest.mark.parametrize(("nodes", "notices"), [(100, 1), (200, 0)])
def test_one_notice_points_a_slow_long_graph_to_scan(monkeypatch, caplog, nodes, notices):
    monkeypatch.setattr(long_graphs, "NOTICE_SECONDS", 1e-9)
    monkeypatch.setattr(long_graphs, "LONG_GRAPH", nodes)
    step = ct.compile(unrolled)
    for n in [1] * SETTLE + [2] * SETTLE:
        step(np.ones(n))
    assert ["ct.func.scan" in message for message in caplog.messages] == [True] * notices
