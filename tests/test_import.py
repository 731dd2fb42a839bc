"""What `import catenary` loads, and that the rest works when it is first used."""

import subprocess
import sys
import textwrap

import pytest

import catenary as ct

LAZY = [
    *("computational_graph", "dataset", "datasets", "distributed", "func", "gradient_check"),
    *("iterators", "privacy", "serializers", "training"),
    *("function_hooks", "link_hooks", "optimizer_hooks"),
]


def printed_by(program):
    """The words that a fresh interpreter prints."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(program)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_an_import_loads_only_the_eager_core():
    loaded = printed_by("""
        import sys, numpy.random
        before = set(sys.modules)
        import catenary
        assert set(catenary.__all__) <= set(dir(catenary))
        print(*set(sys.modules) - before)
    """)
    packages = {name.partition(".")[0] for name in loaded}
    assert packages - sys.stdlib_module_names <= {"catenary", "numpy"}
    assert not packages & {"argparse", "concurrent", "logging", "multiprocessing", "subprocess"}
    assert not packages & {"decimal", "fractions", "pkgutil"}
    assert not {f"catenary.{name}" for name in [*LAZY, "compat", "testing"]} & set(loaded)
    for package in "data", "privacy", "testing", "training", "transforms":
        assert f"catenary._src.{package}" not in loaded
    compiler = {
        name.split(".")[-1] for name in loaded if name.startswith("catenary._src.compiler.")
    }
    assert compiler == {
        "api",
        "alignment",
        "errors",
        "capture",
        "step",
        "profiling",
        "runtime_info",
        "opaque",
        "decorator",
    }


def test_a_name_that_is_no_submodule_is_an_attribute_error():
    with pytest.raises(AttributeError, match=r"does not offer catenary\.distributions"):
        ct.distributions  # noqa: B018


@pytest.mark.slow
@pytest.mark.parametrize("name", LAZY)
def test_each_submodule_may_be_the_first_to_load(name):
    assert printed_by(f"import catenary; print(catenary.{name}.__name__)") == [f"catenary.{name}"]


def test_a_submodule_may_load_while_a_step_is_traced():
    printed = printed_by("""
        import sys, numpy as np, catenary as ct

        @ct.compile
        def step(x, is_late):
            if not is_late:
                return x
            assert ct.privacy.epsilon_for and ct.training.Trainer
            return ct.func.vmap(ct.func.grad(lambda v: v**3))(x)

        for _ in range(3):
            step(np.ones(1), False)
        print("catenary.func" in sys.modules)
        print(*[step(np.full(1, x), True).item() for x in (1.0, 2.0, 3.0, 4.0)], step.compilations)
    """)
    assert printed == ["False", "3.0", "12.0", "27.0", "48.0", "2"]
