"""What a graph cannot express is an error at the user's line, or runs eagerly."""

import numpy as np
import pytest

import catenary as ct
from tests.compiler.trace.snippets import arguments, assert_alike, compare, function_of, table

REFUSED = {
    "branches on an array": """
    x if x.sum() > 0 else y    max(s, z)    1 in k    m.any() and x    sorted(v)
    """,
    "into a plain value": """
    float(s)    int(k[0, 0])    x.tolist()    s.item()    np.float64(s)    {s: 1}
    x.tobytes()    x[: j[0]]    x[j[0] : 0]    x.T.reshape(j[0] * 0 + 2, -1)    x.sum(j[0] % 2)
    np.full(j[0], 1)    np.repeat(v, j[0])    np.tri(4)[j]    np.allclose(x, y)
    [1, 2, 3, 4][j[0]]    x[j[0] : 0] = 1; x    np.split(j, j[:1])    x.var(ddof=s)
    np.zeros_like(x, shape=j[0])
    [1, 2] * k[0, 0]    k[0, 0] * (1, 2)
    """,
    "shape depends on data": """
    x[m]    x[x > 9]    x[m] += 1; x    x[m[:, 0], 0] = 1; x    np.nonzero(k)    np.where(m)
    np.unique(k)
    """,
    "writes in place": """
    t = np.tri(3); t += q; t    np.add(q, 1, out=np.tri(3))    np.clip(q, 0, 1, np.tri(3))
    np.put(x, j, 1); x    np.putmask(x, m, 1); x    np.nan_to_num(o, copy=False)
    np.add.at(np.tri(4), j, 1)    np.put_along_axis(x, j[:, None], 0, 1); x    np.place(x, m, 1); x
    t = np.zeros(4); a = t.__array__(); t += v; a * 2
    """,
    "share memory": """
    t = x[i[0]]; t += 1; x    t = x[i[0]]; x += 1; t    t = c[j[0] % 2][i[0]]; c += 1; t
    t = x.view('i4'); t += 1; x    t = x.view('i4'); x += 1; t + 0
    """,
    "order of .* memory": """
    f.ravel('K')    (f * 2).reshape(-1, order='A')    f.reshape(-1)[0] = 9; f
    f.T.reshape(-1)[0] = 9; f    t = g.ravel(); g += 1; t    t = f * 2; t.ravel()[1] = 0; t
    np.ascontiguousarray(g)[0] = 9; g    g.strides    x.T[::2].ravel('K')
    np.asarray(f, None, 'C')[0] = 1; f    np.ravel(a=f)[0] = 1; f
    """,
    "cannot be compiled": """
    x * 1j    np.fft.fft(x)    x.sort()    x.flat[0]    x[0].base
    np.maximum.at(x, i, 0)    x.astype(str)    x.shape = (12,); x
    np.sum(u, 0, out=v)    np.add.at(k, i, -0.5); k    np.add(x, np.ma.ones(4))
    np.apply_along_axis(lambda t: t * r, 0, x)
    """,
    "random numbers": """
    x + np.random.rand(4)    np.random.shuffle(x)
    """,
}


@pytest.mark.parametrize(
    ("snippet", "cause"), [(each, cause) for cause, text in REFUSED.items() for each in table(text)]
)
@pytest.mark.filterwarnings("ignore:Setting the shape")  # as NumPy warns from 2.5
def test_the_error_names_the_line_and_nothing_changes(snippet, cause):
    function, names = function_of(snippet)
    step = ct.compile(function)
    first, second, untouched = ([arguments(1, 2)[name] for name in names] for _ in range(3))
    step(*first)
    with pytest.raises(ct.CompileError, match=rf"snippet\.py:[12] .*{cause}"):
        step(*second)
    assert_alike(second, untouched)


OUT_OF_RANGE = """
x[i]    x[0, i]    v[i[0]]    x.take(i, 0)    x[i]; 0    x[i, :0]    e[:, i]
np.take_along_axis(v, i, 0)    x[i] = 1; 0    x[i, :0] = 1; 0    np.add.at(x, i, 1); 0
x[[i[0]]] = v; 0    x[i.astype('u1')]
"""


@pytest.mark.parametrize("snippet", table(OUT_OF_RANGE))
@pytest.mark.parametrize("bad", [4, -5, 2**31 - 1])
def test_an_index_out_of_range_raises_and_changes_nothing(snippet, bad):
    function, names = function_of(f"y += 1; i %= 3; i[0] += k[0, 0]; {snippet}")
    step = ct.compile(function)

    def given(index):
        values = arguments(0, 0)
        values["i"][0], values["k"][0, 0] = 0, index
        return [values[name] for name in names]

    for _ in range(4):
        step(*given(0))
    assert step.compilations == 1
    values = given(bad)
    with pytest.raises(IndexError):
        step(*values)
    assert_alike(values, given(bad))


def test_a_host_index_out_of_range_raises():
    step = ct.compile(lambda v, n: v[[n, 0]])
    for n in 0, 1, 2, 1:
        assert step(np.arange(3), n).tolist() == [n, 0]
    with pytest.raises(IndexError):
        step(np.arange(3), 3)


@pytest.mark.parametrize(("bad", "error"), [(np.nan, ValueError), (1e30, OverflowError)])
def test_a_scalar_that_an_integer_array_cannot_hold_raises(bad, error):
    step, k = ct.compile(function_of("k[0] = v[0]; 0")[0]), np.zeros(2, "i4")
    for _ in range(4):
        step(k, np.array([7.5]))
    with pytest.raises(error):
        step(k, np.array([bad]))
    assert k.tolist() == [7, 0]


def is_definite(q):
    try:
        np.linalg.cholesky(q)
    except np.linalg.LinAlgError:
        return False
    return True


def row_or_zeros(q):
    try:
        return q[(q[0, 0] * 9).clip(0).astype(int)] * 1
    except IndexError:
        return np.zeros(2)


def marked_if_in_range(q):
    t = np.zeros(2)
    try:
        t[(q[0, 0] * 9).clip(0).astype(int)] = 1
    except IndexError:
        return -t
    return t


@pytest.mark.parametrize("function", [is_definite, row_or_zeros, marked_if_in_range])
@pytest.mark.parametrize("first", [1.0, -1.0])
def test_a_step_may_catch_an_error_that_depends_on_data(function, first):
    step = ct.compile(function)
    for sign in [first] * 5 + [-first] * 5 + [first]:
        assert_alike(step(np.eye(2) * sign), function(np.eye(2) * sign))


def test_a_step_may_catch_an_error_of_a_host_scalar():
    def function(v, r):
        try:
            return v * (1 / r)
        except ZeroDivisionError:
            return v

    step = ct.compile(function)
    for r in [0.0] * 4 + [2.0] * 4 + [0.0, 4.0]:
        assert_alike(step(np.ones(2), r), function(np.ones(2), r))


def test_a_shape_that_depends_on_data_is_checked_even_when_it_was_empty():
    def function(j):
        return np.delete(j, j).sum()

    step = ct.compile(function)
    for j in [[0, 1]] * 4 + [[1, 1]]:
        assert step(np.array(j)) == function(np.array(j))


@pytest.mark.parametrize("snippet", table("x.ravel('K')    t = x * 2; t.ravel()[1] = 0; t"))
def test_a_step_that_relies_on_memory_order_notices_another(snippet):
    step = ct.compile(function_of(snippet)[0])
    for _ in range(4):
        step(np.ones((3, 4)))
    with pytest.raises(ct.CompileError, match=r"order of .* memory"):
        step(np.ones((4, 3)).T)


def test_a_write_that_a_strided_alias_would_miss_is_refused():
    def function(a, b):
        a += 1
        return b * 1

    step, q = ct.compile(function), np.zeros((2, 2))
    step(q, q.T)
    with pytest.raises(ct.CompileError, match=r"test_refusals\.py.*writes in place"):
        step(q, q.T)
    assert (q == 1).all()


def test_the_disk_cache_tells_apart_what_prints_alike():
    for snippet in table("np.copysign(x, np.nan)    np.copysign(x, -np.nan)"):
        assert compare(snippet)
    for snippet in table("np.linalg.svd(w.T, False)[1] * 2    np.linalg.svd(w.T, True)[1] * 2"):
        assert compare(snippet)
