"""A call that raises changes nothing: for arrays of any size, and however the call is run."""

import collections
import contextlib
import copy
import heapq
import importlib
import pickle
import threading
import tracemalloc
import types

import numpy as np
import optree
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.compiler.capture import eager, variants
from catenary._src.compiler.capture.effects import snapshot
from tests.compiler.capture.twins import Net, assert_same, batches, marked_line, plain, state_of

pytestmark = pytest.mark.filterwarnings("ignore::catenary.CompileWarning")

LIMIT = 1024


@pytest.fixture
def low_limit(monkeypatch):
    """Make a few kilobytes count as large."""
    monkeypatch.setattr(snapshot, "LARGE_BYTES", LIMIT)


def table():
    return np.random.default_rng(0).normal(size=(200, 8))


def under_a_hook(function, monkeypatch):
    step = ct.compile(function)

    def call(*args):
        with ct.function_hooks.TimerHook():
            return step(*args)

    return call


def past_the_budget(function, monkeypatch):
    monkeypatch.setattr(variants, "BUDGET", 0)
    return ct.compile(function)


def abandoning_its_traces(function, monkeypatch):
    return ct.compile(lambda *args: (L.Linear(None, 1)(np.ones((1, 1), "f")), function(*args))[1])


def under_a_transform(function, monkeypatch):
    step = ct.compile(function)
    return lambda *args: ct.func.vjp(lambda x: (x, step(*args)), 1.0, has_aux=True)[2]


eagerly = pytest.mark.parametrize(
    "prepare", [under_a_hook, past_the_budget, abandoning_its_traces, under_a_transform]
)

WRITES = """
a[3] = 7
a[5:150] += 1
a[[1, 1, 9], 2] = 7
a[a > 0] = 0
a *= 2
a.T[1, 2:] = 7
a.reshape(-1)[::3] = 7
a[::-1][:190][4] = 7
row = a[4]; a[4] = 1; row += 1; a[:] = 3
np.add(a, 1, out=a)
np.add.at(a, [0, 0, 7], 1)
np.copyto(a, 7)
np.put(a, [3], 7)
np.putmask(a, a > 0, 7)
np.fill_diagonal(a, 7)
np.clip(a, 0, 1, out=a)
np.cumsum(a, 0, out=a)
np.dot(a + 1, np.eye(8), out=a)
np.nan_to_num(a.__itruediv__(1e-320), copy=False)
np.asarray(a)[0] = 7
np.ascontiguousarray(a)[0] = 7
np.split(a, 2)[1][...] = 7
np.moveaxis(a, 0, 1)[0] = 7
a.fill(7)
a.view(np.int64)[0] = 7
ct.Variable(a).array[0] = 7
[row.fill(7) for row in a]
""".strip().splitlines()
#: Only eager calls take these.
UNTRACEABLE_WRITES = ["a.sort(0)", "a.flat[5] = 7", "a.real = 7", "np.random.shuffle(a)"]


def writer(statement, holder):
    namespace = {"np": np, "ct": ct, "holder": holder, "__name__": __name__}
    source = f"def step(fails):\n a = holder.a\n {statement}\n holder.count += 1\n 1 / (not fails)"
    exec(source, namespace)
    return namespace["step"]


def check_write(statement, prepare, monkeypatch, array):
    ours, theirs = (types.SimpleNamespace(a=a, count=0) for a in (array, array.copy()))
    step, original = prepare(writer(statement, ours), monkeypatch), writer(statement, theirs)
    for fails in True, False, True, False, False, True:
        for function in (step,) if fails else (step, original):
            np.random.seed(0)
            outcome = pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext()
            with outcome, np.errstate(all="ignore"):
                function(fails)
        assert ours.a is array and ours.count == theirs.count
        np.testing.assert_array_equal(array, theirs.a)


@eagerly
@pytest.mark.parametrize("statement", WRITES)
def test_each_way_of_writing_is_made_or_undone(statement, prepare, monkeypatch, low_limit):
    check_write(statement, prepare, monkeypatch, table())


@pytest.mark.parametrize("statement", UNTRACEABLE_WRITES)
def test_so_are_those_that_no_trace_follows(statement, monkeypatch, low_limit):
    check_write(statement, past_the_budget, monkeypatch, table())


@eagerly
@pytest.mark.parametrize("kind", ["strided", "complex", "masked", "memmap"])
def test_each_kind_of_array_is_restored(kind, prepare, monkeypatch, low_limit, tmp_path):
    array = {
        "strided": lambda: table()[::-1, ::2],
        "complex": lambda: table() * 1j,
        "masked": lambda: np.ma.masked_less(table(), -1),
        "memmap": lambda: np.memmap(tmp_path / "data", float, "w+", shape=(200, 8)),
    }[kind]()
    check_write("a[3] += 7", prepare, monkeypatch, array)


def test_a_record_and_a_bytearray_are_restored(monkeypatch, low_limit):
    records, buffer = np.zeros(500, "f8,i4"), bytearray(b"ab")

    def function():
        records[3]["f0"], records["f1"][4] = 1, 2
        buffer.extend(b"c")
        raise KeyError

    step = past_the_budget(function, monkeypatch)
    for _ in range(3):
        with pytest.raises(KeyError):
            step()
    assert records.tolist() == [(0, 0)] * 500 and buffer == b"ab"


@pytest.mark.parametrize("calls", [0, 1, 2, 4])
def test_a_failed_check_undoes_a_write_to_a_truly_large_array(calls):
    data = np.zeros((snapshot.LARGE_BYTES // 8 + 1, 1))

    @ct.compile
    def step(i):
        data[0] += 1
        return data[i]

    for _ in range(calls):
        step(np.array([0]))
    with pytest.raises(IndexError):
        step(np.array([len(data)]))
    assert data[0] == data.sum() == calls


def test_an_array_is_restored_wherever_the_step_finds_it(low_limit):
    arrays = [table() for _ in range(6)]
    link = ct.Link()
    link.add_param("W", (200, 8), float, initializer=arrays[5])
    arrays[5] = link.W.array
    nested, fixed, fill = ((arrays[0],),), types.MappingProxyType({0: arrays[1]}), arrays[2].fill

    @ct.compile
    def step(positional, *, named):
        for array in nested[0][0], fixed[0], positional, named, link.W.array:
            array[0] = 7
        fill(7)
        raise KeyError

    with pytest.raises(KeyError):
        step(arrays[3], named=arrays[4])
    assert_same(arrays, [table()] * 6)
    assert nested[0][0] is arrays[0] and link.W.array is arrays[5]


@eagerly
def test_an_update_is_undone(prepare, monkeypatch):
    model, batch = Net(), next(batches(1))
    optimizer = ct.optimizers.Adam().setup(model)

    def function(fails):
        optimizer.update(lambda: F.softmax_cross_entropy(model(batch[0]), batch[1]))
        return np.array(1 / (not fails))

    step = prepare(function, monkeypatch)
    for _ in range(4):
        step(False)
        before = state_of(optimizer)
        with pytest.raises(ZeroDivisionError):
            step(True)
        assert_same(state_of(optimizer), before)
    assert optimizer.t == 4


def test_a_private_update_is_undone_but_stays_spent():
    model, x = L.Linear(2, 1), np.ones((4, 2), "f")
    settings = {"max_norm": 1.0, "noise_multiplier": 1.0, "batch_size": 4, "dataset_size": 4}
    optimizer = ct.privacy.PrivateOptimizer(ct.optimizers.SGD().setup(model), **settings)
    step = ct.compile(lambda x, n: (optimizer.update(lambda x: F.sum(model(x)), x), 1 / n))
    for _ in range(3):
        step(x, 1)
    before = model.W.array.copy()
    with pytest.raises(ZeroDivisionError):
        step(x, 0)
    np.testing.assert_array_equal(model.W.array, before)
    assert optimizer._ledger.count == 4


@eagerly
@pytest.mark.parametrize("is_mapped", [False, True])
def test_memory_follows_the_rows_that_are_touched(is_mapped, prepare, monkeypatch, tmp_path):
    shape = (2**17, 64)  # 64 MB
    data = np.memmap(tmp_path / "data", float, "w+", shape=shape) if is_mapped else np.zeros(shape)
    embedding = L.EmbedID(1, 1)
    embedding.W.array = np.zeros(shape)

    def function(rows):
        data[rows] += 1
        with ct.no_backprop_mode():
            return F.sum(embedding(rows)) + np.asarray(data)[rows].sum() + data.T[:, 3:5].sum()

    step = prepare(function, monkeypatch)
    tracemalloc.start()
    totals = [step(np.array([3, 9])).item() for _ in range(4)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert totals == [192 * k for k in (1, 2, 3, 4)]
    assert peak < data.nbytes / 10


def test_many_shards_are_not_all_copied(monkeypatch):
    monkeypatch.setattr(snapshot, "LARGE_BYTES", 2**20)
    shards = [np.zeros(2**16) for _ in range(60)]
    step = ct.compile(lambda: shards[7][0] + 1)
    tracemalloc.start()
    assert step() == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * shards[0].nbytes


@eagerly
def test_no_stand_in_is_left_and_views_stay_views(prepare, monkeypatch, low_limit):
    data, state, log = table(), types.SimpleNamespace(), []

    def function():
        state.kept = {"half": (data[:100],)}
        log.append(data.T)
        return data, [data[::2], ct.Variable(data[1:]), np.asarray(data)[:150], data[0]]

    step = prepare(function, monkeypatch)
    for _ in range(3):
        whole, views = step()
        assert ct.as_array(whole) is data
        for view in map(ct.as_array, [*views, state.kept["half"][0], log[-1]]):
            assert type(view) is np.ndarray and view.flags.writeable
            assert np.shares_memory(view, data)
    assert function.__globals__["np"] is np and type(np) is types.ModuleType


def test_a_large_array_reads_as_usual(monkeypatch, low_limit):
    data = table()

    def function():
        copies = data.copy(), copy.deepcopy(data), pickle.loads(pickle.dumps(data)), data + 0
        facts = type(data), data.flags.writeable, repr([data, ct.Variable(data)]), bytes(data)
        return [type(x) for x in copies], facts, np.linalg.norm(data), (data.T @ data).tolist()

    assert ct.compile(function)() == function()


def test_a_write_that_cannot_be_followed_is_refused(low_limit):
    data, generator = table(), np.random.default_rng(0)

    def function():
        data[0] = 7
        generator.random(out=data)  # here

    with pytest.raises(ct.CompileError, match=marked_line(function) + r".*\(data\)"):
        ct.compile(function)()
    np.testing.assert_array_equal(data, table())


def test_an_error_about_a_file_keeps_its_type(low_limit):
    data = table()

    def function():
        with open(__file__) as file:
            file.write(str(data[0]))

    with pytest.raises(OSError, match="not writable"):
        ct.compile(function)()


def test_the_write_of_a_thread_that_runs_beside_the_step_stays(low_limit):
    data, turns = np.zeros(1000), threading.Barrier(2, timeout=30)

    def produce():
        turns.wait()
        data[1] = 5
        turns.wait()

    @ct.compile
    def step(wait):
        data[0] = 1
        wait(), wait()
        raise KeyError

    producer = threading.Thread(target=produce)
    producer.start()
    with pytest.raises(KeyError):
        step(turns.wait)
    producer.join()
    assert data[:2].tolist() == [0, 5]


def test_the_cost_of_finding_the_state_does_not_grow_with_a_log(monkeypatch):
    log, sizes, walk = [], [], eager.CallWalk

    def counting(*args):
        found = walk(*args)
        sizes.append(len(found.slots))
        return found

    def function(n):
        log.extend(np.ones(1) for _ in range(50))
        log[-60:][0] += 1
        return 1 / n

    monkeypatch.setattr(eager, "CallWalk", counting)
    step = under_a_hook(function, monkeypatch)
    for _ in range(8):
        step(1)
    before = copy.deepcopy(log)
    with pytest.raises(ZeroDivisionError):
        step(0)
    assert_same(log, before)
    assert sizes[-1] == sizes[0] and len(sizes) < 5  # then a guard replaces the walk


class Entry:
    def __init__(self, log):
        self.log, self.count, self.total = log, 0, np.zeros(2)

    def __lt__(self, other):
        return False

    def bump(self):
        self.count += 1
        self.total += 1


#: Ways to the oldest entry of a log. Those with a kind's name are for that kind alone.
OLDEST = """
log[0]
list: log[:2][0]
list: log.pop(0)
list: next(iter(log))
list: [*reversed(log)][-1]
list: ([] + log)[0]
list: (log * 1)[0]
list: copy.copy(log)[0]
list: max(log)
list: heapq.heappop(log)
list: take(0)
list: log[0] if type(log) is list else None
deque: log.popleft()
deque: log.copy()[0]
dict: log.get(0)
dict: {**log}[0]
dict: dict(log)[0]
dict: ({} | log)[0]
dict: next(iter(log.values()))
dict: [*log.items()][0][1]
""".strip().splitlines()


@pytest.mark.parametrize("route", OLDEST)
def test_a_write_to_the_oldest_item_of_a_growing_log_is_undone(route, monkeypatch):
    kind, _, expression = route.partition(": ") if ": " in route[:7] else ("", "", route)
    for cls in (list, collections.deque, dict):
        if kind not in ("", cls.__name__):
            continue
        log = cls()
        namespace = {"log": log, "take": log.__getitem__, "copy": copy, "heapq": heapq}
        namespace["__name__"] = __name__
        source = f"def step(fails):\n if fails:\n  ({expression}).bump()\n  raise KeyError"
        exec(source, namespace)
        step = under_a_hook(namespace["step"], monkeypatch)
        for _ in range(4):
            for entry in (Entry(log) for _ in range(50)):
                log.__setitem__(len(log), entry) if cls is dict else log.append(entry)
            step(False)
        oldest = log[0]
        with pytest.raises(KeyError):
            step(True)
        assert (oldest.count, oldest.total.tolist()) == (0, [0, 0])
        assert log[0] is oldest and type(log) is cls and len(log) == 200
        assert "type" not in namespace


USES_OF_THE_NEWEST = [
    "log.append(new)",
    "log.extend([new])",
    "log.append(new + len(log))",
    "log.append(new + log[-1])",
    "log.append(new + log[-70:][0])",
    "logs['a'].append(new)",
    "logs[key].append(new + len(logs[key]))",
    "holder.log.append(new + holder.log[-2])",
    "given.append(new)",
]


def step_on_a_log(statement, log, monkeypatch):
    """The step, and its arguments but the last, which makes it raise after the statement."""
    names = {"log": log, "logs": {"a": log}, "key": "a", "holder": types.SimpleNamespace(log=log)}
    source = f"def step(given, new, fails):\n {statement}\n if fails:\n  raise KeyError"
    exec(source, names := names | {"__name__": __name__})
    return under_a_hook(names["step"], monkeypatch), (log, np.zeros(2**13))


@pytest.mark.parametrize("statement", USES_OF_THE_NEWEST)
def test_items_of_a_log_that_a_step_cannot_reach_are_not_copied(statement, monkeypatch):
    log = [np.zeros(2**13) for _ in range(400)]
    step, arguments = step_on_a_log(statement, log, monkeypatch)
    for _ in range(3):
        step(*arguments, False)
    tracemalloc.start()
    step(*arguments, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(log) == 404 and peak < 100 * log[0].nbytes


@pytest.mark.parametrize(
    "item",
    [
        "log[-90]",
        "log[-90:][1]",
        "logs[key][3]",
        "[*logs.values()][0][3]",
        "given[3]",
        "log[:-9][3]",
    ],
)
def test_each_item_of_a_log_that_a_step_can_reach_is_restored(item, monkeypatch):
    log = [np.zeros(2) for _ in range(200)]
    step, arguments = step_on_a_log(f"log.append(new); {item}[0] += 1", log, monkeypatch)
    for _ in range(3):
        step(*arguments, False)
    before = [x[0] for x in log]
    with pytest.raises(KeyError):
        step(*arguments, True)
    assert [x[0] for x in log] == before and sum(before) == 3


TREE_READERS = {
    "optree": lambda log: len(optree.tree_leaves(log)),
    "optree by a local import": lambda log: len(importlib.import_module("optree").tree_leaves(log)),
    "grad": lambda log: ct.func.grad(lambda tree: sum(tree) ** 2)(log),
    "vmap": lambda log: ct.func.vmap(lambda tree: sum(tree), ([0] * len(log),))(log),
    "clipping": lambda log: ct.full_norm(log),
    "copy": lambda log: (copy.deepcopy(log), pickle.loads(pickle.dumps(log))),
}


@pytest.mark.parametrize("name", TREE_READERS)
def test_a_growing_log_is_a_plain_list_to_code_that_takes_trees(name, monkeypatch):
    read, log = TREE_READERS[name], []
    step = past_the_budget(read, monkeypatch)
    for _ in range(4):
        log += [np.ones(1) for _ in range(35)]
        assert_same(step(log), read(log))


def try_(inner, *args):
    try:
        return inner(*args)
    except (IndexError, ZeroDivisionError):
        return None


def suppress(inner, *args):
    with contextlib.suppress(IndexError, ZeroDivisionError):
        return inner(*args)


@pytest.mark.parametrize("catch", [try_, suppress])
@pytest.mark.parametrize("cause", ["number", "data"])
@pytest.mark.parametrize(
    "prepare", [lambda f, _: ct.compile(f), under_a_hook, abandoning_its_traces]
)
def test_an_inner_step_is_undone_when_the_outer_one_catches_its_error(
    catch, cause, prepare, monkeypatch, low_limit
):
    def run(wrap):
        np.random.seed(0)
        model, large, state = L.Linear(2, 1), table(), types.SimpleNamespace(count=0)
        optimizer = ct.optimizers.Adam().setup(model)

        @ct.compile
        def inner(h, index, divisor):
            optimizer.update(lambda: F.sum(model(h) ** 2))
            large[3] += 1
            h *= 2
            state.count, state.last = state.count + 1, h
            return h[index] * (1 / divisor)

        def outer(x, index, divisor):
            h = x + 1
            state.count += 10
            catch(inner, h, index, divisor)
            return model(h) + large[3, 0]

        step, x = wrap(outer), np.ones((3, 2), "f")
        for fails in [True] * 5 + [False] * 5 + [True, False] * 2:
            index, divisor = 9 * (fails and cause == "data"), int(not fails or cause == "data")
            yield plain((step(x, np.array([index]), divisor), state_of(optimizer), large))
            yield plain(vars(state))

    found = list(run(lambda outer: prepare(outer, monkeypatch)))
    assert_same(found, list(run(lambda outer: outer)), rtol=1e-4)
    assert found[-1]["count"] == 147


def test_a_step_whose_inner_step_always_raises_is_native():
    total = np.zeros(2)
    inner = ct.compile(lambda x: (np.add(total, x, out=total), 1 / 0))
    step = ct.compile(lambda x: (try_(inner, x), total + x)[1])
    assert [step(np.ones(2)).tolist() for _ in range(5)] == [[1, 1]] * 5
    assert step.compilations == 1 and not total.any()


def test_a_step_that_raises_under_vmap_is_undone():
    total = np.zeros(2)
    step = ct.compile(lambda x: (np.add(total, 1, out=total), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        ct.func.vmap(step)(np.ones((3, 2)))
    assert not total.any()


def test_the_made_up_example_of_an_empty_vmap_leaves_a_large_array_alone(low_limit):
    data = np.zeros(1000)

    def function(x):
        data[0] += 1
        return x + data[:2]

    assert ct.func.vmap(function)(np.zeros((0, 2))).shape == (0, 2)
    assert type(data) is np.ndarray and not data.any()


def test_a_log_in_a_default_argument_or_a_class_pattern_is_restored(monkeypatch):
    log = [np.zeros(1) for _ in range(200)]

    def by_default(fails, history=log):
        history[0] += 1
        history.append(np.zeros(1 // (not fails)))

    def by_pattern(fails, holder=types.SimpleNamespace(items=log)):  # noqa: B008
        match holder:
            case types.SimpleNamespace(items=found):
                found[0] += 1
                found.append(np.zeros(1 // (not fails)))

    for function in by_default, by_pattern:
        step = under_a_hook(function, monkeypatch)
        for _ in range(4):
            step(False)
        before = log[0].item()
        with pytest.raises(ZeroDivisionError):
            step(True)
        assert log[0].item() == before
