"""SciPy's functions, sparse products and complex intermediates in a compiled step."""

import statistics

import numpy as np
import pytest
import scipy.fft
import scipy.integrate
import scipy.ndimage
import scipy.signal
import scipy.sparse.linalg
import scipy.special
import scipy.stats
from scipy import linalg
from scipy.fft import irfft, rfft

import catenary as ct
import catenary.functions as F
from tests.compiler.capture.twins import SETTLE, like_eager, marked_line, warnings_like_eager

DENSE = np.diag([4.0, 5, 6, 7]) + np.eye(4, k=1)
SPARSE = scipy.sparse.csr_array(DENSE)
FACTORS = scipy.sparse.linalg.splu(SPARSE.tocsc())
WAVE_NUMBERS = np.arange(3.0)


def positive(x):
    return np.outer(x, x) + np.eye(4, dtype=x.dtype)


def low_pass(x):
    spectrum = rfft(x)
    spectrum[2:] = 0
    spectrum *= 2
    return irfft(spectrum)


CALLS = {
    "solve": lambda x: linalg.solve(DENSE + np.diag(x), x),
    "factors": lambda x: linalg.cho_solve(linalg.cho_factor(positive(x)), x),
    "lu": lambda x: linalg.lu_solve(linalg.lu_factor(positive(x)), x, overwrite_b=False),
    "expm": lambda x: scipy.linalg.expm(positive(x) / 9),
    "numbers": lambda x: x * linalg.norm(x) / linalg.det(positive(x)),
    "least squares": lambda x: linalg.lstsq(positive(x), x)[0],
    "eigenvalues": lambda x: np.sort(linalg.eigvals(positive(x)).real),
    "dct": lambda x: scipy.fft.dct(x, norm="ortho"),
    "spectral derivative": lambda x: irfft(1j * WAVE_NUMBERS * rfft(x)),
    "power": lambda x: abs(scipy.fft.fft(x)) ** 2 + (rfft(x).conj() * rfft(x)).real.sum(),
    "each element": lambda x: sum(abs(z) for z in rfft(x)),
    "low pass": low_pass,
    "NumPy's": lambda x: np.fft.ifft(np.multiply(x, np.fft.fft(x)) * np.exp(1j * x)).imag,
    "convolve": lambda x: scipy.signal.fftconvolve(x, x),
    "filter": lambda x: scipy.ndimage.gaussian_filter1d(x, 1.0),
    "logsumexp": lambda x: scipy.special.logsumexp(x),
    "sparse": lambda x: (SPARSE @ x, x @ SPARSE, SPARSE.T @ positive(x), (2 * SPARSE).dot(x)),
    "made in the step": lambda x: scipy.sparse.diags([1.0, 2, 3, 4]).tocoo() @ x,
    "spsolve": lambda x: scipy.sparse.linalg.spsolve(SPARSE, x),
}


def inputs(dtype="f"):
    return np.random.default_rng(0).uniform(0.5, 1, (SETTLE, 4)).astype(dtype)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_the_eager_result_natively(name):
    like_eager(lambda wrap: map(wrap(CALLS[name]), inputs()), compilations=1)


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "dia_array"])
def test_a_sparse_layer_trains_and_sees_its_matrix_change(kind):
    def scenario(wrap):
        matrix, w = getattr(scipy.sparse, kind)(DENSE), ct.Parameter(np.ones(4))

        class Product(ct.FunctionNode):
            def forward(self, inputs):
                return (matrix @ inputs[0],)

            def backward(self, indexes, grad_outputs):
                return (ct.Variable(matrix.T @ grad_outputs[0].array),)

        @wrap
        def step(x):
            w.cleargrad()
            F.sum(F.tanh(Product().apply((w * x / 9,))[0])).backward()
            w.array -= w.grad

        for _ in range(2):
            for x in inputs("d"):
                step(x)
                yield w
            matrix.data *= -1

    like_eager(scenario)


@pytest.mark.parametrize("mark", [lambda f: f, ct.opaque])
def test_a_result_keeps_the_attributes_beside_its_items(mark):
    fit = mark(scipy.stats.linregress)

    def scenario(wrap):
        step = wrap(lambda x: fit(x, x**2))
        return ((*result, result.intercept_stderr) for result in map(step, inputs("d")))

    like_eager(scenario, compilations=1)


def test_a_call_that_works_in_place_is_refused():
    def function(x):
        scipy.signal.detrend(x, overwrite_data=True)  # here

    step = ct.compile(function)
    with pytest.raises(ct.CompileError, match=marked_line(function) + ".*writes in place"):
        list(map(step, inputs()))


def test_an_error_in_scipy_is_raised_as_it_is():
    step = ct.compile(lambda a: linalg.inv(a))
    for _ in range(SETTLE):
        step(DENSE)
    with pytest.raises(np.linalg.LinAlgError):
        step(0 * DENSE)
    assert step.compilations == 1


def test_complex_values_are_real_arrays_once_a_step_turns_eager(capsys):
    def scenario(wrap):
        @wrap
        def step(x):
            spectrum = rfft(x)
            print(x.shape)
            spectrum[0] = 1j
            return spectrum, SPARSE @ irfft(spectrum)

        for x in inputs():
            spectrum, y = step(x)
            assert type(spectrum) is np.ndarray
            yield spectrum, y

    assert len(warnings_like_eager(scenario)) == 1


def hands_over_a_function(x):
    return scipy.integrate.solve_ivp(lambda t, y: -y, (0, 1), x).y[:, -1]  # here


def imports_locally(x):
    from scipy.linalg import solve

    return solve(DENSE, x)  # here


def calls_extension_code(x):
    return FACTORS.solve(x)  # here


def calls_the_standard_library(x):
    return statistics.mean(x)  # here


def makes_an_object(x):
    return scipy.sparse.diags(x) @ x  # here


def writes_to_an_argument(x):
    scipy.ndimage.uniform_filter1d(x, 2, output=x)  # here


def writes_through_a_view(x):
    spectrum = rfft(x)
    spectrum.real[0] = 0  # here
    return irfft(spectrum)


@pytest.mark.parametrize(
    ("function", "fix"),
    [
        (hands_over_a_function, "ct.opaque"),
        (imports_locally, "ct.opaque"),
        (calls_extension_code, "ct.opaque"),
        (calls_the_standard_library, "ct.opaque"),
        (makes_an_object, "ct.opaque"),
        (writes_to_an_argument, "writes in place"),
        (writes_through_a_view, "copy"),
    ],
)
def test_an_error_names_the_users_line_and_the_fix(function, fix):
    step = ct.compile(function)
    with pytest.raises(ct.CompileError, match=f"{marked_line(function)}.*{fix}"):
        for x in inputs("d"):
            step(x)


def test_a_warning_about_a_librarys_function_names_the_line_that_compiled_it():
    step = ct.compile(F.tanh)
    with pytest.warns(ct.CompileWarning) as caught, ct.function_hooks.TimerHook():
        step(DENSE)
    assert caught[0].filename == __file__
