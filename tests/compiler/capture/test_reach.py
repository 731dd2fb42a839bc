"""However a step spells its way to a value, a change to that value is seen on the next call."""

import array
import collections
import configparser
import contextvars
import ctypes
import dataclasses
import enum
import functools
import io
import operator
import queue
import random
import threading
import types
import weakref

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import tqdm

import catenary as ct
from catenary._src.compiler.capture.discovery import foreign
from tests.compiler.capture.twins import SETTLE, assert_same, like_eager

X = np.linspace(-1, 2, 6, dtype="f")
LEVEL_1 = 1.0


class Knob:
    def __init__(self):
        self.level = 1.0

    def read(self):
        return self.level

    def turn(self, value):
        self.level = value


# Each gives a function that reads a number, and one that changes it.


def by_attrgetter(knob):
    read = operator.attrgetter("level")
    return lambda: read(knob), knob.turn


def by_methodcaller(knob):
    read = operator.methodcaller("read")
    return lambda: read(knob), knob.turn


def by_a_computed_name(knob):
    return lambda: getattr(knob, "lev" + str("el")), knob.turn  # noqa: UP018


def by_astuple(_):
    point = dataclasses.make_dataclass("Point", ["depth"], eq=False, repr=False)(1.0)
    return lambda: dataclasses.astuple(point)[0], lambda x: setattr(point, "depth", x)


def in_a_set(knob):
    knobs = {knob}
    return lambda: sum(each.level for each in knobs), knob.turn


def in_a_frozenset(knob):
    knobs = frozenset({knob})
    return lambda: sum(each.level for each in knobs), knob.turn


def in_a_tuple_key(knob):
    knobs = {(knob, 0): None}
    return lambda: sum(each.level for each, _ in knobs), knob.turn


def in_an_object_array(knob):
    knobs = np.array([knob])
    return lambda: knobs[0].level, knob.turn


def in_a_weak_dict(knob):
    knobs = weakref.WeakValueDictionary(a=knob)
    return lambda: knobs["a"].level, knob.turn


def in_a_dict_view(_):
    levels = {"a": 1.0}
    view = levels.values()
    return lambda: sum(view), lambda x: levels.update(a=x)


def in_a_context_variable(_):
    level = contextvars.ContextVar("level", default=1.0)
    return level.get, level.set


def in_a_buffer(_):
    levels = array.array("d", [1.0])
    return lambda: levels[0], lambda x: levels.__setitem__(0, x)


def in_shared_memory(_):
    level = ctypes.c_double(1.0)
    return lambda: level.value, lambda x: setattr(level, "value", x)


def in_a_record(_):
    table = np.ones(1, [("level", float)])
    record = table[0]
    return lambda: float(record["level"]), table["level"].fill


def in_an_event(_):
    event = threading.Event()
    return lambda: 2.0 if event.is_set() else 1.0, lambda _: event.set()


def in_a_config_parser(_):
    parser = configparser.ConfigParser()
    parser["a"] = {"level": "1"}
    return lambda: parser.getfloat("a", "level"), lambda x: parser.set("a", "level", str(x))


def in_a_sparse_matrix(_):
    matrix = scipy.sparse.csr_array(np.eye(2))
    return lambda: float(matrix.sum()), matrix.data.fill


def behind_vectorize(knob):
    scaled = np.vectorize(lambda x: x * knob.level)
    return lambda: float(scaled(2.0)), knob.turn


def behind_a_partial_method(knob):
    holder = type("Holder", (), {"get": functools.partialmethod(lambda _, k: k * knob.level, 2)})()
    return lambda: holder.get(), knob.turn


def behind_a_cached_property(knob):
    class Holder:
        @functools.cached_property
        def kept(self):
            return knob.level

    holder = Holder()
    return lambda: holder.kept, lambda x: (knob.turn(x), vars(holder).clear())


def behind_an_enum(knob):
    class Mode(enum.Enum):
        ON = 1

        def get(self):
            return knob.level

    mode = Mode.ON
    return lambda: mode.get(), knob.turn


def behind_a_metaclass(knob):
    holder = type("Meta", (type,), {"got": property(lambda _: knob.level)})("Holder", (), {})
    return lambda: holder.got, knob.turn


def behind_a_constructor(knob):
    class Copy:
        def __init__(self):
            self.copied = knob.level

    return lambda: Copy().copied, knob.turn


def behind_the_constructor_of_an_instance(knob):
    class Copy:
        def __init__(self):
            self.copied = knob.level

    old = Copy()
    return lambda: type(old)().copied, knob.turn


def added_to(make):
    def spelling(_):
        owner = make()
        return lambda: getattr(owner, "late", 1.0), lambda x: setattr(owner, "late", x)

    spelling.__name__ = f"added_to_a_{type(make()).__name__}"
    return spelling


def in_a_module_by_a_computed_name(_):
    module, k = types.ModuleType("settings"), 1
    module.level_1 = 1.0
    return lambda: getattr(module, f"level_{k}"), lambda x: setattr(module, "level_1", x)


def behind_a_modules_function_by_a_computed_name(knob):
    module, name = types.ModuleType("losses"), "".join(["x", "y"])
    vars(module).update([(name, knob.read)])
    return lambda: getattr(module, name)(), knob.turn


def behind_a_default_factory(knob):
    levels = collections.defaultdict(knob.read)
    return lambda: (levels["a"], levels.clear())[0], knob.turn


def by_a_format_string(knob):
    return lambda: float("{.level:.1f}".format(knob)), knob.turn  # noqa: UP032


def in_the_type_of_a_key(_):
    table = {1: None}
    return lambda: len(str(*table)), lambda _: (table.clear(), table.update({1.0: None}))


def in_globals_by_a_computed_name(_):
    k = 1
    globals()["LEVEL_1"] = 1.0
    return lambda: globals()[f"LEVEL_{k}"], lambda x: globals().update(LEVEL_1=x)


def in_reloaded_code(_):
    namespace = {"__name__": "notebook"}
    exec("def old(): return 1.0\ndef new(): return 2.0", namespace)
    return namespace["old"], lambda _: setattr(
        namespace["old"], "__code__", namespace["new"].__code__
    )


def in_a_variables_name(_):
    variable = ct.Variable(X, name="a")
    return lambda: len(variable.name), lambda x: setattr(variable, "name", "a" * int(x))


@pytest.mark.parametrize(
    "spelling",
    [
        *(f for name, f in list(globals().items()) if name.startswith(("by_", "in_", "behind_"))),
        added_to(lambda: lambda: None),
        added_to(lambda: type("Settings", (), {})),
        added_to(lambda: types.ModuleType("settings")),
    ],
    ids=lambda spelling: spelling.__name__,
)
def test_a_change_is_seen_on_the_next_call(spelling):
    def scenario(wrap):
        read, change = spelling(Knob())
        step = wrap(lambda x: x * read())
        for value in 2.0, 3.0, 4.0:
            yield [step(X) for _ in range(SETTLE)]
            change(value)

    like_eager(lambda wrap: contextvars.Context().run(list, scenario(wrap)))


def test_a_log_that_only_the_constructor_and_the_loop_mention_may_grow():
    class Experiment:
        def __init__(self):
            self.gain, self.history = 2.0, []
            self.step = ct.compile(self.step)

        def step(self, x):
            return x * getattr(self, "gain", 1.0) if hasattr(x, "shape") else x

    experiment = Experiment()
    for _ in range(40):
        experiment.history.append(experiment.step(X))
    assert_same(experiment.history, [2 * X] * 40)
    assert experiment.step.compilations == 1


def test_an_object_of_another_library_is_read_once_however_many_ways_lead_to_it():
    ring = [queue.Queue() for _ in range(8)]
    for member in ring:
        member.level, member.others = 1, ring[:]
    visits = []
    reader = foreign.StateReader((), lambda value: visits.append(value) or False)
    before = reader.read(ring[0])
    assert sum(value is ring[7] for value in visits) == 8  # once in each list
    assert reader.read(ring[0]) == before
    ring[7].level = 2
    assert reader.read(ring[0]) != before


@pytest.mark.parametrize(
    "value",
    [
        [[1.0] * (foreign.MAX_PARTS // 2 + 1) for _ in range(2)],
        [np.zeros(foreign.MAX_BYTES + 1, "b")],
        functools.reduce(lambda inner, _: [inner], range(foreign.MAX_PARTS + 1), 1.0),
        [io.BytesIO()],
    ],
    ids=["wide", "large", "deep", "compiled"],
)
def test_an_object_is_compared_whole_or_not_at_all(value):
    assert foreign.StateReader((), lambda _: False).read(value) is foreign.UNREADABLE


def test_an_effect_inside_another_librarys_object_is_eager_with_one_warning():
    outbox = queue.Queue()
    step = ct.compile(lambda x: (outbox.put("done"), x + 1)[1])
    with pytest.warns(ct.CompileWarning, match="uses queue.Queue.put") as caught:
        for _ in range(40):
            assert_same(step(X), X + 1)
    assert (outbox.qsize(), len(caught)) == (40, 1)


def test_a_progress_bar_in_the_step_is_eager_and_counts_every_call(monkeypatch):
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)  # no thread
    with tqdm.tqdm(total=30, file=io.StringIO(), mininterval=0) as bar:
        step = ct.compile(lambda x, n: (bar.update(n), x + bar.n)[1])
        with pytest.warns(ct.CompileWarning, match="uses bar, whose state"):
            assert_same([step(X, 1) for _ in range(20)], [X + n for n in range(1, 21)])
    assert step.compilations == 0


def test_a_distribution_with_its_own_generator_stays_fresh():
    def draws(wrap):
        coin = scipy.stats.bernoulli(0.1)
        coin.random_state = np.random.default_rng(0)
        step = wrap(lambda x: x + coin.rvs())
        return [step(X) for _ in range(40)]

    with pytest.warns(ct.CompileWarning, match="draws random numbers"):
        assert_same(draws(ct.compile), draws(lambda function: function))


def test_another_threads_draws_are_not_the_steps():
    turn, done = threading.Semaphore(0), threading.Event()

    def augment():
        while not done.wait(0.0005):
            random.random(), np.random.rand(), turn.release()

    worker = threading.Thread(target=augment)
    worker.start()
    try:
        turn.acquire()
        step = ct.compile(lambda x: sum(x * k for k in range(200)))
        for _ in range(SETTLE):
            step(X)
    finally:
        done.set()
        worker.join()
    assert step.compilations == 1


def test_a_new_iterator_for_each_call_is_eager():
    step = ct.compile(lambda terms: sum(terms))
    with pytest.warns(ct.CompileWarning, match=r"uses args\[0\], whose state"):
        for i in range(20):
            assert_same(step(X * k for k in (1, i)), X + X * i)
