import operator

import pytest

from catenary._src.compiler.trace import tape


@pytest.mark.parametrize("longest", [1, 4, 5, 100])
def test_a_tape_in_pieces_fills_every_register_and_then_checks(longest, monkeypatch):
    monkeypatch.setattr(tape, "LONGEST_PIECE", longest)
    fibonacci, checked = tape.Tape(2), []
    for register in range(8):
        fibonacci.call(operator.add, register, register + 1)
    fibonacci.call(pow, 3, fibonacci.constant(2))
    for register in 0, 4, 11:
        fibonacci.check(checked.append, register)
    assert fibonacci.compile()((1, 1)) == (2, 3, 5, 8, 13, 21, 34, 55, 2, 9)
    assert checked == [1, 5, 9]
