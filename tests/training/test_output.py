"""Progress in a terminal, a notebook and a log, and events for TensorBoard."""

import io
import os
import re
import struct
import sys

import numpy as np
import pytest

import catenary as ct
from tests.training.scenarios import Terminal, make_trainer

X = ct.training.extensions


def printed_to(out, folder, steps=40):
    trainer = make_trainer(ct, folder, (steps, "iteration"))
    trainer.extend(X.LogReport(trigger=(steps // 2, "iteration")))
    trainer.extend(X.PrintReport(["iteration"], out=out))
    trainer.extend(X.ProgressBar(update_interval=1, out=out))
    trainer.run()


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_a_log_or_a_dumb_terminal_gets_a_few_plain_lines(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("TERM", "dumb" if kind is Terminal else "xterm")
    printed_to(out := kind(), tmp_path)
    lines = out.getvalue().split("\n")
    assert all(line.isprintable() for line in lines)
    bars = [line for line in lines if line.startswith("total [")]
    assert len(bars) == 11 == len(lines) - 4
    progress = (
        r"total \[#{10}\.{10}\] 50.00% 20 iter, 8 epoch / 40 iterations, \S+/s, 0:\d\d:\d\d left"
    )
    assert re.fullmatch(progress, bars[5])


def test_a_notebook_is_left_with_only_the_table(tmp_path):
    out = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})(newline="")
    printed_to(out, tmp_path)
    assert out.getvalue().count("\rtotal [") == 40 and "\033" not in out.getvalue()
    shown = []
    for line in out.getvalue().split("\n"):
        shown.append("")
        for part in line.split("\r"):
            shown[-1] = part + shown[-1][len(part) :]
    assert [line.strip() for line in shown] == ["iteration", "20", "40", ""]


def test_no_line_wraps_in_a_narrow_terminal(tmp_path):
    termios = pytest.importorskip("termios", reason="this system has no pseudo-terminals")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 30))
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as out:
        printed_to(out, tmp_path, steps=2)
        text = b""
        while text.count(b"\033[4A") < 2:
            text += screen.read(4096)
    assert max(map(len, re.sub(r"\033\[\d*[AJ]", "", text.decode()).splitlines())) == 30


def events_in(folder):
    """Each record is a length, a checksum, the message and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    for path in sorted(folder.iterdir()):
        file = io.BytesIO(path.read_bytes())
        while header := file.read(12):
            yield Event.FromString(file.read(struct.unpack("<QI", header)[0] + 4)[:-4])


def test_tensorboard_gets_what_the_log_does_and_drops_what_a_resumed_run_repeats(tmp_path):
    def start():
        trainer = make_trainer(ct, tmp_path, (6, "iteration"))
        trainer.updater.get_optimizer("main").add_hook(ct.optimizer_hooks.GradientMonitor())
        trainer.extend(X.TensorBoardReport(trigger=(2, "iteration")))
        trainer.extend(X.LogReport(trigger=(2, "iteration")))
        trainer.extend(X.snapshot(), trigger=(3, "iteration"))
        return trainer

    (whole := start()).run()
    ct.serializers.load_npz(tmp_path / "snapshot_iter_3", resumed := start())
    resumed.run()
    points, restarts = [], []
    for event in events_in(tmp_path / "tensorboard"):
        if event.session_log.status == event.session_log.START:
            restarts.append(event.step)
            points = [point for point in points if point[1] < event.step]
        points += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    assert restarts == [1, 4]
    for key in "main/loss", "gradient/norm", "gradient/update_ratio/predictor":
        expected = [
            (entry["iteration"], entry[key]) for entry in whole.get_extension("LogReport").log
        ]
        np.testing.assert_allclose([p[1:] for p in points if p[0] == key], expected, rtol=1e-6)


def test_tensorboard_has_each_point_as_soon_as_it_is_logged(tmp_path):
    def read(trainer):
        events = events_in(tmp_path / "tensorboard")
        found.append([e.step for e in events for v in e.summary.value if v.tag == "main/loss"])

    trainer, found = make_trainer(ct, tmp_path), []
    trainer.extend(X.TensorBoardReport(trigger=(1, "iteration")))
    trainer.extend(read)
    trainer.run()
    assert found == [list(range(1, last + 1)) for last in range(1, 9)]


def test_without_tensorboardx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[tensorboard\]"):
        X.TensorBoardReport()
