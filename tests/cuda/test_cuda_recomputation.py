"""`F.forget` in a compiled step on the GPU."""

import numpy as np

import catenary as ct
import catenary.functions as F
from tests.cuda.twins import CPU, on_both


def test_it_gives_the_gradient_of_a_plain_call(device):
    def run(place):
        def block(h):
            return F.sin(F.dropout(h @ h.T))

        def gradient(x):
            x = ct.Variable(x)
            y = block(block(x)) if place == CPU else F.forget(block, F.forget(block, x))
            return ct.grad([F.sum(y * y)], [x])[0].array

        step = gradient if place == CPU else ct.compile(gradient)
        results = [step(place.send(np.linspace(-1, n, 12).reshape(4, 3) / 4)) for n in range(4)]
        assert place == CPU or "barrier" in step.graph()
        return results, {}

    on_both(device, run, 1e-9)
