"""Straight-line Python programs, for the work around a native call."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.user_frames import Line

#: The most steps in one generated function. Python takes kilobytes a line to compile one.
LONGEST_PIECE = 1000
#: Calls that a tape emits as inline expressions, which run twice as fast.
_INLINE: dict[Any, str] = {
    operator.getitem: "{}[{}]",
    operator.__add__: "{} + {}",
    operator.__sub__: "{} - {}",
    operator.__mul__: "{} * {}",
    operator.__truediv__: "{} / {}",
    operator.__pow__: "{} ** {}",
}


def exact(value: object) -> Any:
    """A key that tells apart what `==` confuses, such as 1, 1.0 and True, or 0.0 and -0.0."""
    if type(value) in (int, str, bool):
        return type(value), value
    if isinstance(value, float | complex | numpy.generic):
        return type(value), numpy.asarray(value).tobytes()
    if isinstance(value, tuple):
        return type(value), tuple(map(exact, value))
    if isinstance(value, numpy.ndarray):
        mask = exact(getattr(value, "mask", None))  # `ma.masked.tobytes()` would raise
        return type(value), value.shape, value.dtype, numpy.asarray(value).tobytes(), mask
    if gpu.is_gpu_array(value):
        return type(value), exact(value.get())  # type: ignore[attr-defined]
    if isinstance(value, list | set | bytearray):
        return type(value), exact(tuple(value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def define(lines: Sequence[str], constants: dict[str, Any]) -> Callable[..., Any]:
    """Execute `lines`, and return the function `run` that they define.

    Text from users must never be in `lines`. Pass it in `constants`, the function's globals.
    """
    constants.update(__name__=__name__, __file__=__file__)  # marks its frames as library code
    exec(compile("\n".join(lines), "<catenary>", "exec"), constants)
    return constants.pop("run")


class Tape:
    """A straight-line program. Each step fills a new register with a constant or a call's result.

    Args:
        given: The number of registers that are filled before the first step.
    """

    def __init__(self, given: int) -> None:
        self.given = given
        self.steps: list[tuple[Callable[..., Any] | None, Any]] = []
        self.checks: list[tuple[Callable[[Any], object], int]] = []

    def __len__(self) -> int:
        return self.given + len(self.steps)

    def constant(self, value: object) -> int:
        self.steps.append((None, value))
        return len(self) - 1

    def call(self, function: Callable[..., Any], *registers: int) -> int:
        self.steps.append((function, registers))
        return len(self) - 1

    def check(self, function: Callable[[Any], object], register: int) -> None:
        """Add a call of `function` on a register, to run after all steps. It may raise."""
        if (function, register) not in self.checks:
            self.checks.append((function, register))

    def signature(self) -> list[Hashable]:
        """A key that is equal for equivalent tapes, ignoring the source lines in their messages."""
        steps = [(None, None) if isinstance(step[1], Line) else step for step in self.steps]
        return [*(step if step[0] else exact(step[1]) for step in steps), *self.checks]

    def compile(self) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        """Generate a function that maps the given registers to all the remaining registers."""
        if len(self.steps) <= LONGEST_PIECE:
            return self._compile_piece(self.given, len(self))
        ends = [*range(self.given, len(self), LONGEST_PIECE), len(self)]
        pieces, first = [self._compile_piece(*span) for span in itertools.pairwise(ends)], ends[0]

        def run(given: tuple[Any, ...]) -> tuple[Any, ...]:
            registers = list(given[:first])
            for piece in pieces:
                registers += piece(registers)
            return tuple(registers[first:])

        return run

    def _compile_piece(self, start: int, end: int) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """Generate the function that maps the registers before `start` to those up to `end`."""

        def name(register: int) -> str:
            return f"given[{register}]" if register < start else f"r{register}"

        lines, constants = ["def run(given):"], {}
        for register in range(start, end):
            function, operands = self.steps[register - self.given]
            if function is None:
                constants[name(register)] = operands
            elif type(function) is type(operator.add) and function in _INLINE:
                lines.append(f" r{register} = {_INLINE[function].format(*map(name, operands))}")
            else:
                constants[f"f{register}"] = function
                lines.append(f" r{register} = f{register}({', '.join(map(name, operands))})")
        for number, (function, register) in enumerate(self.checks if end == len(self) else ()):
            constants[f"check{number}"] = function
            lines.append(f" check{number}({name(register)})")
        lines.append(f" return ({''.join(f'r{i},' for i in range(start, end))})")
        return define(lines, constants)
