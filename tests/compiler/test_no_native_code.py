"""Where native code cannot be made, everything runs eagerly, with one warning."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

PROGRAM = """
import pickle, sys, warnings
import numpy as np
import catenary as ct, catenary.functions as F, catenary.links as L

def train():
    model = L.Linear(4, 2)
    optimizer = ct.optimizers.Adam().setup(model)

    @ct.compile
    def step(x):
        optimizer.update(lambda: F.sum(F.sin(F.dropout(model(x))) ** 2))

    for _ in range(6):
        step(np.random.rand(5, 4).astype("f"))
    assert step.compilations == 0
    return model.W.array

def train_privately():
    model = L.Linear(300, 300)  # so much noise is drawn on the pool's threads
    data = ct.datasets.TupleDataset(np.random.rand(12, 300).astype("f"))
    for seed in 0, None:
        optimizer = ct.privacy.PrivateOptimizer(
            ct.optimizers.SGD().setup(model),
            max_norm=1.0, noise_multiplier=1.0, batch_size=4, dataset_size=12, seed=seed,
        )
        before = model.W.array.copy()
        for batch in optimizer.batches(data, steps=3):
            optimizer.update(lambda x: F.sum(F.tanh(model(x))), *batch)
    # Three steps of rate 0.01, each with noise of deviation 1 over a batch of 4.
    np.testing.assert_allclose((model.W.array - before).std(), 0.01 * 3**0.5 / 4, rtol=0.05)
    return before

def minimize():
    model = L.Linear(2, 1)
    ct.func.minimize(lambda: F.sum((model.W - 3) ** 2) + F.sum(model.b**2), model)
    return model.W.array

def kernel():
    from catenary._src.base.tracing_hooks import native
    native.BREAK_EVEN = native.LEAST_CALLS = 0
    x = np.random.rand(native.LARGE)
    return np.stack([native.kernel(lambda x: x * x + 1)(x) for _ in range(2)])

def align():
    with ct.aligned_memory():
        return np.arange(3.0)

results = []
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for task in sys.argv[1:]:
        np.random.seed(0)
        results.append((task, globals()[task]()))
told = [str(x.message) for x in caught if x.category is ct.CompileWarning]
sys.stdout.buffer.write(pickle.dumps((dict(results), told)))
"""
TASKS = ["train", "train_privately", "minimize", "kernel", "align"]
SKIP = 77

#: What stands in the way, as code that runs first, and what the warning then says.
OBSTACLES = {
    # Linux's own memory-deny-write-execute switch, for this process alone.
    "no executable memory": (
        "import ctypes, sys\n"
        f"if sys.platform != 'linux' or ctypes.CDLL(None).prctl(65, 1, 0, 0, 0): sys.exit({SKIP})",
        "no executable memory",
    ),
    "another processor": (
        "import llvmlite.binding as llvm; llvm.get_process_triple = lambda: 'riscv64-linux-gnu'",
        "no code generator for riscv64",
    ),
    "no LLVM": ("import sys; sys.modules['llvmlite'] = None", "LLVM does not load"),
    "a missing symbol": (
        "from catenary._src.compiler.cpu.runtime import jit\n"
        "jit._TRAILER += 'declare void @no() define void @f() { call void @no() ret void }'",
        "could not be linked",
    ),
}


def run(preamble, tasks, cache, **variables):
    command = [sys.executable, "-c", f"{preamble}\n{PROGRAM}", *tasks]
    variables = os.environ | variables | {"CATENARY_CACHE_DIR": str(cache)}
    done = subprocess.run(command, capture_output=True, env=variables, timeout=300)
    if done.returncode == SKIP:
        pytest.skip("the system cannot deny executable memory")
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


@pytest.fixture(scope="module")
def eager_results(tmp_path_factory):
    return run("", TASKS, tmp_path_factory.mktemp("eager"), CATENARY_COMPILE="0")[0]


@pytest.mark.parametrize(
    ("obstacle", "tasks"),
    [
        *[pytest.param(name, TASKS, id=name) for name in OBSTACLES],
        pytest.param("another processor", ["train_privately"], id="a private step alone"),
    ],
)
def test_the_results_are_the_eager_ones_with_one_warning(obstacle, tasks, eager_results, tmp_path):
    preamble, reason = OBSTACLES[obstacle]
    results, warnings = run(preamble, tasks, tmp_path)
    (warning,) = warnings
    assert "steps run eagerly" in warning and reason in warning
    for task in tasks:
        np.testing.assert_array_equal(results[task], eager_results[task], task)
