"""A step pays for the items that it reads, whatever the size of their container."""

import collections
import copy
import dataclasses
import functools
import json
import sys
import threading
import tracemalloc
import types
import warnings

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from tests.compiler.capture.twins import SETTLE, assert_same, like_eager, warnings_like_eager

X = np.arange(3, dtype="f")
SIZE = 100
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@dataclasses.dataclass
class Example:
    x: np.ndarray
    weight: float

    def weighted(self):
        return self.x * self.weight


class Words(ct.dataset.DatasetMixin):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def get_example(self, i):
        return self.rows[i]

    def doubled(self, i):
        return self.pick(self.rows, i) * 2

    def pick(self, rows, i):
        return rows[i][0]


def first_of(scale, rows, i):
    return scale * rows[i][0] if i >= 0 else first_of(scale, rows, len(rows) + i)


def world(size):
    """Globals with containers of `size` items."""
    pairs = [(np.full(3, i, "f"), i % 7) for i in range(size)]
    return {
        "__name__": __name__,
        "first_of": first_of,
        "pairs": pairs,
        "frozen": tuple(pairs),
        "queue": collections.deque(pairs),
        "numbers": [i / 2 for i in range(size)],
        "order": list(range(size))[::-1],
        "table": {f"k{i}": np.full(3, i, "f") for i in range(size)},
        "by_number": {i: i / 4 for i in range(0, 2 * size, 2)},
        "by_pair": {(i, "a"): i / 4 for i in range(size)},
        "counts": collections.Counter({f"k{i}": i for i in range(size)}),
        "vocabulary": {f"k{i}" for i in range(size)},
        "records": [{"x": np.full(3, i, "f"), "t": [i]} for i in range(size)],
        "examples": [Example(np.full(3, i, "f"), i / 2) for i in range(size)],
        "splits": {"train": pairs},
        "holder": types.SimpleNamespace(train=pairs),
        "words": Words(pairs),
        "subset": ct.datasets.SubDataset(pairs, 5, size),
        "zipped": ct.datasets.TupleDataset([x for x, _ in pairs], [t for _, t in pairs]),
    }


def define(body, names):
    exec(f"def step(x, i, given=None):\n {body}", names)
    return names["step"]


#: Each is native with one compilation, while `i` changes on every call.
READS = """
return x / len(pairs)
return x / len(given) + given[i][0]
return x if pairs else -x
return x + pairs[3][0] + pairs[-1][1]
a, t = pairs[i]; return x + a * t
return x + frozen[i][0] + queue[2 * i + 40][0]
return x + pairs[(i + 1) % len(pairs)][0]
return x + sum(a * t for a, t in pairs[i : i + 3])
return x * numbers[order[i]]
return x * table["k5"] * table.get("absent", 2)
return x * by_number[2 * i] * by_number.get(2 * i + 1, 3)
return x * by_pair[4, "a"] * counts["k3"] + counts["absent"]
return x * ("k3" in vocabulary) + ("absent" in table)
return x + records[i]["x"] * records[i]["t"][0]
return x + examples[i].weighted()
return x / len(splits["train"]) + holder.train[i][0]
return x + first_of(2, pairs, i) / first_of(1, given, 5).sum()
return x + words.doubled(i)
rows = pairs; return x / len(rows) + rows[i][0]
return x / len(words) + words[i][0]
return x / len(subset) + subset[3][0]
return x / len(zipped) + zipped[i][0]
""".strip().splitlines()


def change_everything(names):
    pairs = names["pairs"]
    for i, (array, _) in enumerate(pairs):
        array += 1
        pairs[i] = array if i % 2 else array * 2, i % 5
        names["numbers"][i] *= 3
        names["table"][f"k{i}"] *= 2
        names["records"][i]["t"][0] += 1
        names["examples"][i].weight -= 1
    pairs.append(pairs[0])
    names["order"].reverse()
    names["table"]["absent"] = X
    names["counts"].update(["k3", "absent"])
    names["vocabulary"].remove("k3")
    names["by_number"].update({i: -i for i in range(2 * SIZE)} | {1: 0.5})
    names["by_pair"][4, "a"] = 9.0


@pytest.mark.parametrize("body", READS)
def test_a_read_is_native_and_current(body):
    def scenario(wrap):
        names = world(SIZE)
        step = wrap(define(body, names))
        yield [step(X, i, names["pairs"]) for i in range(4, 14)]
        assert getattr(step, "compilations", 1) == 1
        change_everything(names)
        yield [step(X, i, names["pairs"]) for i in range(14, 20)]

    like_eager(scenario)


def costs(step, calls):
    """The functions called, and the peak of memory, in each of the calls."""
    for args in calls:
        events = collections.Counter()
        tracemalloc.start()
        sys.setprofile(lambda _, event, __, events=events: events.update([event]))
        try:
            step(*args)
        finally:
            sys.setprofile(None)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        yield events["call"] + events["c_call"], peak


@pytest.mark.filterwarnings("ignore::catenary.CompileWarning")
@pytest.mark.parametrize(
    "body",
    [
        "return x / len(pairs)",
        "a, t = pairs[i]; return x + a * t",
        slow("return x + subset[i][0] + first_of(2, pairs, -1) + words.doubled(3)"),
        slow("return x * table[given] + examples[i].weighted() / len(zipped)"),
    ],
)
def test_no_call_costs_more_for_a_larger_container(body):
    def measure(size):
        step = ct.compile(define(body, world(size)))
        return list(costs(step, [(X, i, f"k{i // 6}") for i in range(8)]))

    measure(SIZE), measure(100 * SIZE)  # these fill the caches of code
    for small, large in zip(measure(SIZE), measure(100 * SIZE), strict=True):
        assert large[0] < 1.1 * small[0] + 1000 and large[1] < 1.5 * small[1] + 40_000


def test_an_eager_step_costs_no_more_for_a_larger_container():
    body = "numbers.append(1.0); return x + records[i]['x'] * numbers[-1] + examples[i].x"

    def measure(size):
        step = ct.compile(define(body, world(size)))
        with ct.function_hooks.TimerHook(), pytest.warns(ct.CompileWarning, match="hook"):
            return list(costs(step, [(X, i) for i in range(5)]))

    measure(SIZE)
    for small, large in zip(measure(SIZE), measure(100 * SIZE), strict=True):
        assert large[0] < 1.1 * small[0] and large[1] < 1.5 * small[1] + 40_000


def test_a_growing_length_becomes_an_input():
    def scenario(wrap):
        buffer = [X] * SIZE
        step = wrap(lambda x: x / len(buffer) + buffer[-1])
        for i in range(30):
            buffer.append(X + i)
            yield step(X)

    like_eager(scenario, compilations=1)


def test_only_what_the_step_reads_is_guarded():
    names = world(SIZE)
    step = ct.compile(define("return x * table['k5'] + pairs[i][0]", names))
    for i in range(2 * SETTLE):
        names["table"][f"new{i}"], names["pairs"][50 + i] = None, None
        assert_same(step(X, i), X * 5 + i)
    assert step.compilations == 1
    assert {
        "table['k5'] is an array of shape (3,) and dtype float32, with any values",
        "pairs[args[1]] is a tuple of length 2",
    } < set(step.guards())


WRITES = """
pairs[i][0][...] += x
a, _ = frozen[i]; a *= 2
records[i]["t"][0] += 1; records[i]["last"] = x * 2
examples[i].weight += 1; examples[i].x = x + 1
table.get("k3")[...] += x
for a, _ in pairs[i : i + 2]: a += 1
words[i][0][...] = x
numbers[i] = 5.0
table["k1"] = x * i
numbers.append(1.0); numbers[-1]; pairs[i][0][...] = 7
""".strip().splitlines()


def state(names):
    examples = [vars(example) for example in names["examples"]]
    return examples, [names[x] for x in ("pairs", "numbers", "table", "records")]


@pytest.mark.parametrize("body", WRITES)
def test_a_write_to_an_item_happens_on_each_call(body):
    def scenario(wrap):
        names = world(SIZE)
        step = wrap(define(body, names))
        for i in range(8):
            step(X + i, i // 2 * 3)
        assert {type(r.get("last", X)) for r in names["records"]} == {np.ndarray}
        yield state(names)

    warnings_like_eager(scenario)


@pytest.mark.filterwarnings("ignore::catenary.CompileWarning")
@pytest.mark.parametrize("earlier_calls", [0, 1, slow(2), 6])
@pytest.mark.parametrize("body", WRITES)
def test_a_write_to_an_item_is_undone(body, earlier_calls):
    names = world(SIZE)
    step = ct.compile(define(f"{body}\n return x[given]", names))
    for i in range(earlier_calls):
        step(X, i, np.array([0]))
    before = copy.deepcopy(state(names))
    with pytest.raises(IndexError):
        step(X, 20, np.array([9]))
    assert_same(state(names), before)
    assert (type(names["pairs"]), type(names["words"].rows)) == (list, list)


@pytest.mark.parametrize(
    "body",
    [
        "return x * sum(numbers)",
        "return x * np.array(numbers).mean()",
        "return x * len(json.dumps(numbers))",
        "return x * (type(numbers) is list) * (3.0 in numbers) * numbers[0]",
        "return x * max(by_number.values()) + by_number[0]",
        "return x * getattr(holder, 'train')[0][1] + len(holder.train)",
        "return x * helper(numbers) + numbers[1]",
        "return x * len(repr(box)) + box.items[0]",
        "return x * helpers[i % 2]() + numbers[1]",
        "return x * sum(sum(t for _, t in part) for part in [subset[:4]])",
        "return ct.func.vmap(lambda a: a * numbers[0])(x)",
        "return x * boxed[0][0] + numbers[1]",
        "return x * helper(v=numbers) + numbers[1]",
        "return ct.func.scan(lambda c, _: (c + numbers[6], None), x, length=3)[0] + numbers[0]",
        "return ct.func.grad(lambda a: (a * a * numbers[6]).sum())(x)",
        "return ct.compile(lambda a: a * numbers[i * 6])(x)",
        "return solve(x) + numbers[6]",
        "return x * defaults[i] + len(defaults)",
    ],
)
def test_any_other_use_of_a_long_container_is_current(body):
    def scenario(wrap):
        names = world(SIZE) | {"np": np, "json": json, "ct": ct, "helper": lambda v: sum(v)}
        numbers = names["numbers"]
        names["boxed"] = np.empty(1, object)
        names["boxed"][0] = numbers
        names["solve"] = ct.opaque(lambda a: a * numbers[0])
        names["box"] = types.SimpleNamespace(items=numbers)
        names["helpers"] = [lambda: sum(numbers)] * SIZE
        names["defaults"] = collections.defaultdict(float, dict.fromkeys(range(3, SIZE), 2.0))
        step = wrap(define(body, names))
        for i in range(2):
            yield [step(X, i) for _ in range(SETTLE + 1)]
            numbers[0] = numbers[6] = names["by_number"][50] = 777.25
            names["pairs"][0] = names["pairs"][6] = X, 9

    warnings_like_eager(scenario)


def test_an_index_out_of_range_and_a_missing_key_raise_as_eagerly():
    step = ct.compile(define("return x * numbers[i] * by_number[i]", world(SIZE)))
    for i in range(0, 16, 2):
        assert_same(step(X, i), X * (i / 2) * (i / 4))
    with pytest.raises(IndexError):
        step(X, SIZE)
    with pytest.raises(KeyError, match=r"^3$"):
        step(X, 3)


def test_links_in_a_long_list_are_trained():
    def scenario(wrap):
        heads = [L.Linear(3, 1) for _ in range(SIZE)]

        @wrap
        def step(x, i):
            head = heads[i]
            head.cleargrads()
            F.sum(head(x[None]) ** 2).backward()
            head.W.array -= 0.01 * head.W.grad

        for i in range(12):
            step(X, i)
        yield [head.W.array for head in heads]

    like_eager(scenario, compilations=1)


def test_another_threads_call_does_not_disturb_a_native_step():
    names, inside, leave = world(SIZE), threading.Event(), threading.Event()
    native = ct.compile(define("return x * sum(numbers)", names))
    names["pause"] = lambda: (inside.set(), leave.wait(30))
    waiting = ct.compile(define("pause(); return x * numbers[i]", names))
    expected = [native(X, 0) for _ in range(SETTLE)][-1]
    thread = threading.Thread(target=waiting, args=(X, 1))
    thread.start()
    try:
        assert inside.wait(30)
        with warnings.catch_warnings(action="error"):
            assert_same([native(X, 0) for _ in range(SETTLE)], [expected] * SETTLE)
    finally:
        leave.set()
        thread.join()
    assert native.compilations == 1 and type(names["numbers"]) is list
