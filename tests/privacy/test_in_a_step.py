"""A private update inside `ct.compile` is undone when it raises."""

import copy

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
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
