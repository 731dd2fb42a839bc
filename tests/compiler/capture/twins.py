"""Running one scenario eagerly and compiled, side by side."""

import inspect
import os
import warnings

import numpy as np
import optree

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.compiler.capture.untracked import Untracked

#: Enough calls for a new variant to be traced twice and then run natively twice.
SETTLE = 5


class Net(ct.Chain):
    def __init__(self):
        super().__init__()
        self.gain = 1.0
        with self.init_scope():
            self.hidden = L.Linear(None, 6)
            self.out = L.Linear(6, 3)

    def forward(self, x):
        return self.out(F.tanh(self.hidden(x) * self.gain))


def batches(count, rows=5, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield rng.standard_normal((rows, 4)).astype("f"), rng.integers(3, size=rows).astype("i")


def training_step(model, optimizer):
    def step(x, t):
        loss = F.softmax_cross_entropy(model(x), t)
        model.cleargrads()
        loss.backward()
        optimizer.update()
        return loss

    return step


def state_of(optimizer):
    """Copies of all that an update changes."""
    rules = [(p.array, p.update_rule.state, p.update_rule.t) for p in optimizer.target.params()]
    return plain((optimizer.t, rules))


def plain(tree):
    return optree.tree_map(lambda x: np.array(ct.as_array(x)), tree)


def assert_same(actual, expected, rtol=0.0, atol=0.0):
    actual, structure = optree.tree_flatten(plain(actual))
    expected, expected_structure = optree.tree_flatten(plain(expected))
    assert structure == expected_structure
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol, atol, strict=True)


def like_eager(scenario, compilations=None):
    """Run `scenario(wrap)`, a generator, in both modes: it must yield the same values."""
    steps, results = [], []

    def wrap(function):
        steps.append(ct.compile(function))
        return steps[-1]

    for each in (lambda function: function), wrap:
        np.random.seed(0)
        results.append([plain(value) for value in scenario(each)])
    assert results[0]
    assert_same(results[1], results[0], rtol=2e-4, atol=2e-6)
    assert all(step.compilations >= 1 for step in steps)
    assert compilations is None or sum(step.compilations for step in steps) == compilations
    return steps[0]


def hidden(value):
    """A function that gives `value` without the compiler's knowing, for tests that spy on it."""
    return Untracked(value).get


def warnings_like_eager(scenario):
    """As `like_eager`, for a step that need not be native. Gives the CompileWarnings' texts."""
    results = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ct.CompileWarning)
        for wrap in (lambda function: function), ct.compile:
            np.random.seed(0)
            results.append([plain(value) for value in scenario(wrap)])
    assert results[0]
    assert_same(results[1], results[0], rtol=2e-4, atol=2e-6)
    return [str(each.message) for each in caught if each.category is ct.CompileWarning]


def marked_line(function):
    """A pattern for the `file:line` in `function` that ends with the comment `# here`."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = (i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))
    return rf"{os.path.basename(inspect.getsourcefile(function))}:{first + offset}\b"
