"""A private update inside `ct.compile` is undone when it raises, with a backup or without one."""

import copy
import functools
import types

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.compiler.capture.eager import EagerCalls
from catenary._src.compiler.capture.tail_calls import needs_no_backup
from tests.privacy.models import chain, normal
from tests.privacy.reference import private

pytestmark = pytest.mark.filterwarnings("ignore::catenary.CompileWarning")

X = normal(4, 2)


def noisy(model, **settings):
    wrapped = ct.optimizers.Adam().setup(model)
    return private(model, wrapped, **{"noise_multiplier": 1} | settings)


def state_of(optimizer):
    """All that can be saved, apart from the ledger, and the gradients."""
    serializer = ct.serializers.DictionarySerializer()
    optimizer.target.serialize(serializer["model"])
    optimizer._optimizer.serialize(serializer["optimizer"])
    gradients = {path: p.grad for path, p in optimizer.target.namedparams()}
    return copy.deepcopy(serializer.target | gradients | {"max_norm": optimizer.max_norm})


class Owner:
    def __init__(self):
        self.model = L.Linear(2, 1)
        self.optimizer = noisy(self.model)

    def loss(self, x):
        return F.sum(self.model(x))

    @property
    def counted_loss(self):
        self.count = 1
        return self.loss

    def step(self, x):
        result = self.optimizer.update(self.loss, x=x)
        return result  # noqa: RET504


def test_only_a_step_that_does_nothing_else_goes_without_a_backup():
    owner = Owner()
    optimizer, loss, update = owner.optimizer, owner.loss, owner.optimizer.update

    def discarding(x):
        update(loss, x)

    def writing_first(x):
        owner.count = 1
        return update(loss, x)

    def catching(x):
        try:
            return update(loss, x)
        except KeyError:
            owner.count = 1
            raise

    @functools.wraps(type(optimizer).update)
    def decorated(self, *args):
        return update(*args) / 0

    other = types.SimpleNamespace(update=types.MethodType(decorated, optimizer))
    for step in lambda x: optimizer.update(loss, x), owner.step, discarding, update:
        assert needs_no_backup(step, (X,))
    for step in (
        writing_first,
        catching,
        lambda x: update(loss, x).item(),
        lambda x: update(loss, x).missing,
        lambda x: update(loss, owner.loss(x).array),
        lambda x: update(owner.counted_loss, x),
        lambda x: owner.step(x),
        lambda x: other.update(loss, x),
        lambda x: x and update(loss, x),
    ):
        assert not needs_no_backup(step, (X,))
    assert not hasattr(owner, "count")


def test_such_a_step_copies_nothing_once_it_has_run(monkeypatch):
    owner = Owner()
    step = ct.compile(owner.step)
    step(X)
    monkeypatch.setattr(EagerCalls, "back_up", None)
    before = owner.model.W.array.copy()
    step(X)
    assert owner.optimizer.t == 2 and (owner.model.W.array != before).any()


def fail(error):
    def hook(optimizer):
        for parameter in optimizer.target.params():
            parameter.array += 1
        raise error

    return hook


@pytest.mark.parametrize("error", [KeyError, TypeError, KeyboardInterrupt])
@pytest.mark.parametrize("case", ["plain", "quantile", "no noise", "lazy layer", "eager step"])
def test_an_error_in_a_hook_changes_nothing_but_the_ledger(case, error):
    model = chain(a=L.Linear(2, 1))
    settings = {"quantile": {"clipping": "quantile"}, "no noise": {"noise_multiplier": 0}}
    optimizer = noisy(model, **settings.get(case, {}))
    if case == "eager step":
        optimizer.add_hook(lambda optimizer: model.a.W.grad.tolist(), "untraceable")

    def loss(x):
        return sum(F.sum(layer(x)) for layer in model.children())

    step = ct.compile(lambda x: optimizer.update(loss, x))
    for _ in range(2):
        step(X)
    if case == "lazy layer":
        model.add_link("b", L.Linear(1))
    optimizer.add_hook(fail(error), timing="post")
    before = state_of(optimizer)
    with pytest.raises(error):
        step(X)
    np.testing.assert_equal(state_of(optimizer), before)
    assert optimizer._ledger.count == 3
