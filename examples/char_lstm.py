"""Train a character LSTM on a text file, with a Trainer, and let it write.

Each update backpropagates through one window of text, in a native `scan`. The gradient is clipped
twice: by value at each time step, inside the graph, and by its norm before the update. With
Debian's bible-kjv, `bible -l10000 gen1:1-rev22:21 > kjv.txt` makes a text to try.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.training import StandardUpdater, Trainer, extensions

MAX_NORM = 10.0
MAX_SLOPE = 1.0  # of one stream's loss, with respect to one unit of its LSTM's output
HELD_OUT_BATCHES = 20


class CharLSTM(ct.Chain):
    def __init__(self, characters: int, units: int) -> None:
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(characters, 32)
            self.lstm = L.StatelessLSTM(32, units)
            self.out = L.Linear(units, characters)
        self.units, self.state = units, None

    def reset_state(self) -> None:
        self.state = None

    def advance(self, state, x):
        """One time step: from the state `(c, h)` and a character's vector to the next state."""
        c, h = self.lstm(*state, x)
        # In the state too, so that what flows back from later steps is clipped as well.
        h = F.gradient_clip(h, MAX_SLOPE / len(x))
        return (c, h), h

    def read(self, codes: np.ndarray) -> ct.Variable:
        """The scores of the next character after each of `codes`, of shape (time, streams)."""
        start = self.state or (np.zeros((codes.shape[1], self.units), np.float32),) * 2
        (c, h), outputs = ct.func.scan(self.advance, start, self.embed(codes))
        # The truncation: the next window starts from this state, but without its graph.
        self.state = c.array, h.array
        return self.out(outputs.reshape(-1, self.units))

    def forward(self, window: np.ndarray) -> ct.Variable:
        """The loss for each character but the first, summed over time and averaged over streams."""
        inputs, targets = window.T[:-1], window.T[1:]
        loss = F.softmax_cross_entropy(self.read(inputs), targets.ravel())
        ct.report({"bits": loss / math.log(2)}, self)
        return loss * len(inputs)


def main() -> None:
    args = parse_arguments()
    try:
        text = read_text(args.text, args.encoding)
        alphabet, codes = np.unique(
            np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True
        )
        train, held_out = split(codes.astype(np.int32), args.streams, args.window)
        args.out.mkdir(parents=True, exist_ok=True)
    except (LookupError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    np.random.seed(args.seed)
    model = CharLSTM(len(alphabet), args.units)
    optimizer = ct.optimizers.Adam().setup(model)
    clipping = ct.optimizer_hooks.GradientClipping(MAX_NORM)
    optimizer.add_hook(clipping)
    batches = ct.iterators.SerialIterator(train, args.streams, shuffle=False)
    updater = StandardUpdater(batches, optimizer, compile=True)
    trainer = Trainer(updater, (args.steps, "iteration"), args.out)
    trainer.extend(extensions.LinearShift("alpha", (0.01, 0.001), (0, args.steps)))

    reader = model.copy()  # the same weights, with a state of its own
    points = sorted({math.ceil(args.steps * tenth / 10) for tenth in range(1, 11)})

    def tenths() -> ct.training.triggers.ManualScheduleTrigger:
        return ct.training.triggers.ManualScheduleTrigger(points, "iteration")

    batches = ct.iterators.SerialIterator(held_out, args.streams, repeat=False, shuffle=False)
    evaluator = extensions.Evaluator(batches, reader, eval_hook=lambda _: reader.reset_state())
    trainer.extend(evaluator, "held_out", tenths())
    for key, value in (
        ("norm", lambda _: clipping.norm),
        ("clipped", lambda _: clipping.norm > MAX_NORM),
    ):
        trainer.extend(extensions.observe_value(key, value), trigger=(1, "iteration"))
    bits = ["main/bits", "held_out/main/bits"]
    trainer.extend(extensions.LogReport(trigger=tenths()))
    trainer.extend(extensions.PrintReport(["iteration", *bits, "norm", "clipped", "elapsed_time"]))
    trainer.extend(extensions.PlotReport(bits, "iteration", tenths(), label, "char_lstm.png", "o"))
    trainer.run()

    sample = generate(reader, train[0], args.length, args.temperature)
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the characters
    print("\nsample:\n" + "".join(map(chr, alphabet[sample])))
    print(f"\nplot of the bits per character: {args.out / 'char_lstm.png'}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, or UTF-16 or -32 with a byte-order mark")
    parser.add_argument("--encoding", help="any other, such as cp1252 or shift_jis")
    parser.add_argument("--out", type=Path, default=Path("result"), help="for the log and the plot")
    parser.add_argument("--steps", type=int, default=2000, help="the number of updates")
    parser.add_argument("--streams", type=int, default=32, help="the places that are read at once")
    parser.add_argument("--window", type=int, default=32, help="the characters in one update")
    parser.add_argument("--units", type=int, default=192)
    parser.add_argument("--length", type=int, default=400, help="the characters in the sample")
    parser.add_argument("--temperature", type=float, default=0.6, help="lower is less daring")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in "steps", "streams", "window", "units", "length", "temperature":
        if not getattr(args, name) > 0:
            parser.error(f"--{name} must be above 0")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 2**32 - 1")
    return args


def read_text(path: Path, encoding: str | None) -> str:
    return "".join(ct.datasets.TextDataset(path, encoding)[:])


def split(codes: np.ndarray, streams: int, window: int) -> tuple[np.ndarray, np.ndarray]:
    """The windows to train on, and those of the text's end, which is held out."""
    batch = streams * window
    if len(codes) < 2 * (batch + 1):
        raise ValueError(
            f"the text has {len(codes):,} characters, but needs {2 * (batch + 1):,}: "
            "give a longer one, or lower --streams or --window"
        )
    held = max(1, min(len(codes) // batch // 10, HELD_OUT_BATCHES)) * batch + 1
    return windows(codes[:-held], streams, window), windows(codes[-held:], streams, window)


def windows(codes: np.ndarray, streams: int, window: int) -> np.ndarray:
    """Rows of `window + 1` characters, in which each row goes on from the one a batch before it."""
    count = (len(codes) - 1) // (streams * window)
    rows = np.lib.stride_tricks.sliding_window_view(codes, window + 1)[::window][: streams * count]
    return rows.reshape(streams, count, -1).swapaxes(0, 1).reshape(-1, window + 1)


def generate(model: CharLSTM, start: np.ndarray, length: int, temperature: float) -> list[int]:
    """`start`, and then `length` characters that the model draws one by one."""
    model.reset_state()
    codes = start.tolist()
    with ct.no_backprop_mode():
        for position in range(len(start) + length - 1):
            scores = model.read(np.array([[codes[position]]], np.int32)).array[0]
            if position == len(codes) - 1:
                codes.append(np.argmax(scores + temperature * np.random.gumbel(size=len(scores))))
    return codes


def label(figure, axes, summary) -> None:
    axes.set(title="Character LSTM", ylabel="bits per character")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


if __name__ == "__main__":
    main()
