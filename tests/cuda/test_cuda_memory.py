"""How much of a GPU's memory a norm takes, and what happens when CUDA or cuBLAS finds none."""

import contextlib
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary import optimizer_hooks as H
from catenary._src.clipping import norms
from catenary._src.clipping.arithmetic import Arithmetic
from catenary._src.compiler.cuda.codegen import products

CHUNK = 2048


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr("catenary._src.clipping.on_gpu.CHUNK", CHUNK)


def peak_bytes(cupy, function):
    """The most memory that `function` holds at one time."""
    pool, peaks = cupy.cuda.MemoryPool(), [0]

    def allocate(size):
        memory = pool.malloc(size)
        peaks.append(pool.used_bytes())
        return memory

    with cupy.cuda.using_allocator(allocate):
        function()
    return max(peaks)


NORMS = {
    "quick": lambda arithmetic, x: norms.quick_norm(arithmetic, [x]),
    "transposed": lambda arithmetic, x: norms.quick_norm(arithmetic, [x.T]),
    "tight": lambda arithmetic, x: norms.tight_norm(arithmetic, [x[:1], x[1:].T]),
    "third": lambda arithmetic, x: norms.p_norm(arithmetic, [x], 3),
    "rows": norms.row_norms,
    "columns": lambda arithmetic, x: norms.norms_along(arithmetic, x, (0,)),
    "flat": lambda arithmetic, x: norms.norms_along(arithmetic, x.reshape(-1), (0,)),
}


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_takes_a_small_part_of_its_arrays_memory(cupy, short_chunks, name, dtype):
    x = np.random.randn(500, 600).astype(dtype)
    on_gpu, found = cupy.asarray(x), []
    arithmetic = Arithmetic(on_gpu)
    assert peak_bytes(cupy, lambda: found.append(NORMS[name](arithmetic, on_gpu))) < x.nbytes / 4
    axis = {"rows": 1, "columns": 0}.get(name)
    order = 3 if name == "third" else 2
    expected = (abs(x.astype(np.longdouble)) ** order).sum(axis) ** (1 / np.longdouble(order))
    np.testing.assert_allclose(found[0].value(arithmetic).get().ravel(), expected, 1e-14)


def test_clipping_a_gradient_takes_a_small_part_of_its_memory(cupy, device):
    link = L.Linear(600, 500, nobias=True).to_device(device)
    link.W.grad = cupy.ones_like(link.W.array)
    optimizer = ct.optimizers.SGD().setup(link)
    optimizer.add_hook(H.GradientClipping(1.0))
    assert peak_bytes(cupy, lambda: optimizer.call_hooks("pre")) < 1.25 * link.W.array.nbytes
    assert 1 - 1e-6 < np.linalg.norm(link.W.grad.get().astype(float)) <= 1


@pytest.mark.parametrize(("dtype", "size"), [("e", 300), ("f", 1e30), ("d", 1e200), ("d", 1e-200)])
def test_norms_over_any_axes_and_strides(cupy, dtype, size):
    x = (np.random.uniform(-1, 1, (3, 9000, 2)) * size).astype(dtype)
    x[0] /= 64
    for view, axes in itertools.product(
        [lambda x: x, lambda x: x.T[:, ::-2], lambda x: x[:, :4096], lambda x: x[:, :0]],
        [(), (1,), (0, 1), (0, 2), (0, 1, 2)],
    ):
        on_gpu = view(cupy.asarray(x))
        found = norms.norms_along(arithmetic := Arithmetic(on_gpu), on_gpu, axes).value(arithmetic)
        expected = np.sqrt(((view(x) / np.longdouble(size)) ** 2).sum(axes, keepdims=True)) * size
        np.testing.assert_allclose(found.get(), expected.astype(float), 1e-14, strict=True)


def test_the_quick_norm_of_a_scalar_an_empty_array_and_a_broadcast_one(cupy):
    arrays = [
        cupy.full((), 3, "f"),
        cupy.empty((2, 0), "f"),
        cupy.broadcast_to(cupy.ones(1, "e"), (4, 4)),
    ]
    assert norms.quick_norm(Arithmetic(arrays[0]), arrays).root.item() == 5


def test_a_norm_in_chunks_is_still_rounded_up_exactly(device, short_chunks):
    arrays = [np.random.randn(*shape) * 1e170 for shape in [(3,), (0,), (70, 90), (2000,), (900,)]]
    found = ct.full_norm(device.send(arrays)).item()
    exact = sum(Fraction(x) ** 2 for array in arrays for x in array.ravel().tolist())
    assert Fraction(math.nextafter(found, 0)) ** 2 < exact <= Fraction(found) ** 2
    arrays[-1][0] = np.nan
    assert np.isnan(ct.full_norm(device.send(arrays)).item())


#: Each call that takes memory from outside CuPy's pool, and the status by which it says it cannot.
FAILURES = [
    ("moduleLoadData", 2),
    ("moduleGetFunction", 2),
    ("launchKernel", 2),
    ("graphInstantiate", 2),
    ("graphLaunch", 2),
    ("cublasCreate_v2", 1),
    ("cublasCreate_v2", 3),
    ("cublasDgemmStridedBatched", 3),
]


@contextlib.contextmanager
def failing(name, status, when=lambda count: True):
    """Make one of the emulator's functions fail. Gives a list with an entry for each failure."""
    from tests.cuda.emulator import libraries, machine

    cuda, counter, failures = ct.cuda.cupy.cuda, itertools.count(), []

    def replacement(original, fail):
        def call(*args):
            if not when(next(counter)):
                return original(*args)
            failures.append(name)
            return fail()

        return call

    def raise_error():
        if name in vars(machine.Runtime):
            raise cuda.runtime.CUDARuntimeError(status)
        error = cuda.driver.CUDADriverError.__new__(cuda.driver.CUDADriverError, "out of memory")
        error.status = status  # its `__init__` would ask the real driver for the text
        raise error

    with pytest.MonkeyPatch.context() as patch:
        if name in libraries.CUBLAS:
            codes, original = libraries.CUBLAS[name]
            patch.setitem(libraries.CUBLAS, name, (codes, replacement(original, lambda: status)))
        else:
            owner = machine.Runtime if name in vars(machine.Runtime) else machine.Driver
            patch.setattr(owner, name, replacement(getattr(owner, name), raise_error))
        yield failures


def counting_step(patch):
    """A step that writes to a dense and a strided array, ahead of two calls of cuBLAS."""
    patch.setattr(products, "CUBLAS_WORK", 1)
    count, table = ct.cuda.to_gpu((np.zeros(()), np.zeros(4)))
    strided = table[::2]

    @ct.compile
    def step(x):
        count[...] += 1
        strided[...] += 1
        return np.tanh(np.tanh(x / x.sum() @ x) @ x / x.sum())

    return step, lambda: [count.item(), *table.tolist()[::2]]


@pytest.mark.parametrize(("name", "status"), FAILURES)
def test_a_compiled_step_raises_memory_error_and_stores_nothing(machine, name, status, monkeypatch):
    cupy, machine.free_bytes = ct.cuda.cupy, 2**20
    x = cupy.ones((3, 3))
    warm_up, _ = counting_step(monkeypatch)  # so that only the step's own kernels are left to load
    for _ in range(4):
        warm_up(x)
    step, counts = counting_step(monkeypatch)
    step(x)
    done, errors = 1, 0
    for first_failure in 0, 1, 2, 0, 1, math.inf:  # while compiling, and then natively
        with cupy.cuda.Stream(), failing(name, status, first_failure.__le__):
            try:
                step(x)
                done += 1
            except MemoryError as error:
                errors += "GPU 0 is out of memory" in str(error)
        assert counts() == [done] * 3
    assert errors and step.compilations == 1


@pytest.mark.parametrize("name", sorted(dict(FAILURES).keys() - {"launchKernel"}))
def test_a_compiled_step_takes_the_memory_that_cupys_pool_holds_idle(machine, name, monkeypatch):
    cupy = ct.cuda.cupy
    pool, x = cupy.get_default_memory_pool(), cupy.ones((3, 3))
    step, counts = counting_step(monkeypatch)
    step(x)
    with cupy.cuda.Stream():
        cupy.empty(2**22)
        idle = pool.total_bytes()
        with failing(name, dict(FAILURES)[name], lambda _: pool.total_bytes() >= idle) as failures:
            for _ in range(3):
                step(x)
    assert counts() == [4] * 3 and len(failures) == 1


@pytest.mark.parametrize(("name", "status"), [("cublasGemmEx", 3), ("launchKernel", 2)])
def test_eager_code_raises_memory_error_wherever_it_fails(machine, name, status):
    model = L.Classifier(ct.Sequential(L.Linear(3, 3), F.tanh, L.Linear(3, 2))).to_gpu()
    optimizer = ct.optimizers.Adam().setup(model)
    optimizer.add_hook(H.GradientClipping(0.1))
    x, t = ct.cuda.to_gpu((np.ones((2, 3), "f"), np.arange(2)))

    def step():
        optimizer.update(model, x, t)
        y = ct.Variable(x)
        ct.grad([F.concat([F.exp(y @ y.T), y])], [y])

    for calls_that_work in itertools.count():
        with failing(name, status, calls_that_work.__eq__) as failures:
            try:
                step()
                break
            except MemoryError as error:
                assert "GPU 0 is out of memory" in str(error)
    assert calls_that_work > 5 and not failures


@pytest.mark.parametrize(("name", "status"), [("cublasGemmEx", 1), ("launchKernel", 700)])
def test_other_failures_keep_their_own_errors(machine, name, status):
    x = ct.cuda.to_gpu(np.ones((3, 3), "f"))
    with failing(name, status), pytest.raises(RuntimeError) as caught:
        F.exp(F.matmul(x, x))
    assert caught.value.status == status
