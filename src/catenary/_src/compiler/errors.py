"""The compiler's exceptions and warnings, and a function that builds each `CompileError`.

Each message names the user's line, says why the line cannot be compiled, and suggests a fix.
"""

import warnings

from catenary._src.base.user_frames import Line, user_line

#: A note added to a TypeError raised during a trace, since extension code in other libraries
#: rejects a stand-in with that error.
STAND_IN_NOTE = (
    "ct.compile was tracing this call, with stand-ins for its arrays and changing numbers. If it "
    "works with CATENARY_COMPILE=0, move that line into a function marked ct.opaque, or out of "
    "the step."
)
NEEDS_REAL_NUMBER = "hands a number that changes between calls to code that takes no stand-in"
MANY_SHAPES = (
    "is called with many shapes{}, so each runs eagerly until compiling it will repay. Pad the "
    "arrays to a few lengths."
)
SLOW_TO_COMPILE = (
    "%s: this step takes seconds to compile, since it has %d array operations. If a Python loop "
    "makes them, write it with ct.func.scan, whose body is compiled once."
)
TOO_LARGE = (
    "helps to make over {:,} array operations, too many to compile. Write a Python loop with "
    "ct.func.scan, whose body is compiled once"
)


class CompileError(RuntimeError):
    """Raised when a compiled step does something that native code could not reproduce.

    The message names the line of the step and suggests a fix. The call that raised is undone.
    """


class CompileWarning(UserWarning):
    """Warns that a compiled step runs eagerly, so its result is correct but not accelerated."""


class NoNativeCode(RuntimeError):
    """Native code for the CPU cannot be made or run in this process; the message says why."""


class UnsafeInputs(Exception):
    """A call's arrays break an assumption of the native program; the message says which."""


#: The exceptions raised by a step that cannot be traced. The last three come from code that is
#: passed a tracer but accepts only real arrays.
TRACING_FAILURES = (CompileError, TypeError, AttributeError, NotImplementedError)
#: The exceptions raised when the CPU back end cannot be loaded or cannot generate code.
NATIVE_FAILURES = (ImportError, OSError, NoNativeCode)


def describe_failure(error: Exception) -> str:
    """Describe one of the `TRACING_FAILURES` as the reason for running eagerly."""
    return str(error) if isinstance(error, CompileError) else f"tracing gave {error!r}"


_has_warned_of_no_native_code = False


def warn_of_no_native_code(obstacle: str) -> None:
    """Warn that native code is unavailable, once per process, since all steps are affected."""
    global _has_warned_of_no_native_code
    if not _has_warned_of_no_native_code:
        _has_warned_of_no_native_code = True
        message = f"native code is unavailable, so steps run eagerly: {obstacle}"
        warnings.warn_explicit(message, CompileWarning, *user_line())


def describe_obstacle(error: Exception) -> str:
    """Describe one of the `NATIVE_FAILURES` as the reason for running eagerly."""
    return str(error) if isinstance(error, NoNativeCode) else f"LLVM does not load ({error})"


def branch(line: Line) -> CompileError:
    return CompileError(
        f"{line} branches on an array that changes between calls. "
        "Use F.where or ct.func.cond for a choice, ct.func.while_loop for a loop, or ct.opaque for "
        "code that needs no derivative."
    )


def escape(line: Line) -> CompileError:
    return CompileError(
        f"{line} turns an array that changes between calls into a plain value, which would be "
        "frozen in the native code. Keep it an array, or return it and convert it outside the "
        "step. For a loop of that many steps, use ct.func.while_loop. Move code that needs real "
        "values, such as a solver, into a function marked ct.opaque. To write into a new array, "
        "make that with `get_array_module(x).zeros`."
    )


def needs_real_number(line: Line) -> CompileError:
    return CompileError(f"{line} {NEEDS_REAL_NUMBER}. Convert it first, with `int` or `float`.")


def data_shape(line: Line) -> CompileError:
    return CompileError(
        f"{line} makes an array whose shape depends on data, as reading through a boolean mask "
        "does. Keep the shape, and mask with F.where. If only a value in between has that shape, "
        "compute it in a function marked ct.opaque."
    )


def untracked_write(line: Line) -> CompileError:
    return CompileError(
        f"{line} writes in place in a way that the compiler cannot follow. Write `a = a + b` for "
        "`a += b`, or assign with `a[index] = value` to an array that is an argument, is kept on a "
        "link, or was made with `get_array_module(x).zeros`."
    )


def unwatched_write(line: Line, names: list[str]) -> CompileError:
    return CompileError(
        f"{line} needs to write to a read-only array. Large arrays ({', '.join(names[:3])}) are "
        "read-only to other libraries during a compiled step, which could not undo their writes. "
        "Pass a copy, and assign it back with `a[...] = copy`."
    )


def moving_view(line: Line) -> CompileError:
    return CompileError(
        f"{line} needs an array to share memory with another at a place that changes between "
        "calls. Take a copy with `.copy()`, and assign it back if you change it."
    )


def memory_order(line: Line) -> CompileError:
    return CompileError(
        f"{line} depends on the order of an array's elements in memory, which native code does not "
        "keep for a transposed or strided array. Take a `.copy()` of the array first."
    )


def unsupported(line: Line, what: str) -> CompileError:
    return CompileError(
        f"{line} uses {what}, which cannot be compiled. Move it into a function marked ct.opaque, "
        "or out of the step."
    )


def cannot_deliver(line: Line, what: str) -> CompileError:
    return CompileError(
        f"{line} returns or keeps {what}, which cannot be compiled. Use real arrays, "
        "Variables, containers or your own plain objects."
    )


def hands_over_function(line: Line, name: str) -> CompileError:
    return CompileError(
        f"{line} uses {name} with a function, which cannot be compiled. Use ct.func.vmap or "
        "ct.func.scan, or move the call into a function marked ct.opaque."
    )


def changed_result(line: Line, name: str, now: object, before: object) -> CompileError:
    return CompileError(
        f"{line} gets {now} from the opaque function {name}, which gave {before} for arguments of "
        "these shapes before. Pad its results to one shape, and keep their dtypes."
    )


def changed_argument(line: Line, name: str) -> CompileError:
    return CompileError(
        f"{line} calls the opaque function {name}, which writes to an argument that is only a copy "
        "in a compiled step. Return the new values instead."
    )


def stale_gradient(line: Line, name: str, variable: str) -> CompileError:
    return CompileError(
        f"{line} calls the opaque function {name}, which uses the gradient of {variable} after the "
        "step has changed it. Pass the gradient as an argument, or do that in the step itself."
    )


def host_randomness(line: Line) -> CompileError:
    return CompileError(
        f"{line} draws random numbers outside catenary, and native code would repeat them on every "
        "call. Use ct.random or F.dropout, or draw outside the step and pass the result in."
    )


def leak(made: Line, where: str) -> CompileError:
    return CompileError(
        f"{made} makes an array that is {where}, where a compiled step cannot deliver it. "
        "Return it, report it, or assign it to an attribute."
    )


def escaped_example(line: Line) -> CompileError:
    return CompileError(
        f"{line} gives an array of one example under vmap, which is used after the call has ended. "
        "Return it from the mapped function, and reset a recurrent link's state inside that."
    )


def unrepeatable(line: Line) -> CompileError:
    return CompileError(
        f"{line} did something else than on an earlier call, though nothing that the compiler can "
        "watch had changed: it may depend on something private to NumPy, SciPy or catenary that "
        "was changed from outside. Pass what changes in as an argument."
    )


def hidden_graph(line: Line) -> CompileError:
    return CompileError(
        f"{line} differentiates through a Variable whose graph lies on the other side of a call to "
        "a compiled step. Differentiate inside the step that builds the graph, or cut it there "
        "with `unchain_backward()`."
    )
