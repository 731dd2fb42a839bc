"""A test that takes `cupy` runs twice: on the stand-in, as `slow`, and on a real GPU, as `gpu`."""

import itertools
import sys

import pytest

import catenary as ct
from catenary._backend import gpu
from catenary._compiler.cuda import driver
from catenary._compiler.front import code, purity
from catenary._compiler.front.observer import Observer

EMULATED = pytest.param("emulated", marks=pytest.mark.slow)


def install_stand_in(patch):
    pytest.importorskip("cupy", reason="the stand-in checks each call against the installed CuPy")
    from tests.cuda import fake_arrays, fake_cuda

    fake_arrays.special()  # the real one must load while CuPy is itself
    fake_arrays.machine.reset()
    fake_cuda.sources.clear()
    patch.setitem(sys.modules, "cupy", fake_arrays.cupy)
    count_as_cupy(patch)
    return fake_arrays


def count_as_cupy(patch):
    """Keep the compiler from taking the stand-in's Python for the user's, and from watching it."""
    is_users, handler_for = code.is_users, Observer._handler_for

    def is_fake(namespace):
        return str(namespace.get("__name__")).startswith("tests.cuda.fake_")

    def skipping(observer, frame):
        return observer._skip if is_fake(frame.f_globals) else handler_for(observer, frame)

    patch.setattr(
        code, "is_users", lambda found, *rest: not is_fake(found) and is_users(found, *rest)
    )
    patch.setattr(Observer, "_handler_for", skipping)
    for module in "arrays", "cuda", "machine", "numbers":
        patch.setitem(purity._VERDICTS, f"tests.cuda.fake_{module}", True)


@pytest.fixture(params=[EMULATED, pytest.param("hardware", marks=pytest.mark.gpu)])
def cupy(request, monkeypatch):
    if request.param == "emulated":
        return install_stand_in(monkeypatch).cupy
    if not gpu.is_available():
        pytest.skip("no GPU")
    return gpu.load_cupy()


@pytest.fixture
def device(cupy):
    return ct.get_device(0)


@pytest.fixture
def nvrtc_too(cupy, monkeypatch):
    """On the stand-in, all that the test compiles must also pass NVRTC, for the A100 and H100."""
    yield
    fake = sys.modules.get("tests.cuda.fake_cuda")
    if fake is not None and cupy is fake.cupy:
        assert fake.sources
        monkeypatch.setitem(sys.modules, "cupy", fake.real)
        monkeypatch.setattr(gpu, "load_cupy", lambda: fake.real)
        for source, capability in itertools.product(fake.sources, (80, 90)):
            assert driver.compile_source(source, capability).startswith(b"\x7fELF")


@pytest.fixture(params=[EMULATED])
def machine(monkeypatch):
    """The stand-in's state, for the tests that count its work or make it fail."""
    return install_stand_in(monkeypatch).machine
