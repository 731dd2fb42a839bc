"""Private steps through `scan`, `while_loop` and `cond`."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.compiler.per_example.passes import norms
from catenary.func import cond, scan, while_loop
from tests.privacy.reference import assert_native_equals_loop

WIDTH = 12


class Model(ct.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(40, WIDTH)
            self.cell = L.Linear(WIDTH, WIDTH)
            self.other = L.Linear(WIDTH, WIDTH)

    def advance(self, h, ids):
        return F.tanh(self.cell(h) + self.embed(ids)), None

    def scanned(self, ids, **options):
        return F.sum(scan(self.advance, self.embed(ids[:, 0]), ids.T, **options)[0] ** 2)

    def checkpointed(self, ids):
        return self.scanned(ids, checkpoint=True)

    def dropped(self, ids):
        def body(h, row):
            return self.advance(F.dropout(h), row)

        return F.sum(scan(body, self.embed(ids[:, 0]), ids.T)[0] ** 2)

    def padded(self, ids):
        return self.scanned(ids, length=ids[0, 3] % 5)

    def repeated(self, ids):
        def body(state):
            return state[0] + 1, self.advance(state[1], ids[:, 1])[0]

        start = np.zeros((), "i"), self.embed(ids[:, 0])
        _, h = while_loop(lambda state: state[0].array < ids[0, 2] % 4, body, start, max_steps=3)
        return F.sum(h**2)

    def branched(self, ids):
        def body(h, row):
            return cond(
                row.array[0] % 2 == 0, lambda: self.advance(h, row)[0], lambda: self.other(h)
            ), None

        return F.sum(scan(body, self.embed(ids[:, 0]), ids.T)[0] ** 2)


@pytest.mark.parametrize(
    "name",
    [
        "scanned",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ["dropped", "padded", "repeated", "branched", "checkpointed"]
        ),
    ],
)
def test_each_example_is_clipped_natively_from_its_factors(name, monkeypatch):
    factored, factorise = {}, norms.factorise

    def spy(gradient):
        found = factorise(gradient)
        factored[gradient.shape] = (
            factored.get(gradient.shape, True) and found is not None and found.rest is None
        )
        return found

    monkeypatch.setattr(norms, "factorise", spy)
    with ct.using_config("dtype", np.float64):
        model, ids = Model(), np.random.randint(40, size=(9, 4)).astype("i")
        assert_native_equals_loop(model, getattr(model, name), [ids], 1e-9, monkeypatch)
    assert factored[WIDTH, WIDTH] == factored[40, WIDTH] == (name != "checkpointed")
