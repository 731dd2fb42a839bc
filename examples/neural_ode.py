"""Fit a neural ODE to a noisy trajectory of a damped pendulum (Chen et al. 2018).

A small network stands for the unknown law of motion. Each update integrates it with `odeint` over
short pieces of the trajectory and differentiates through the adaptive solver, in native code. The
learnt law is then solved over the whole trajectory, and beyond its end.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp
from tqdm import trange

import catenary as ct
import catenary.functions as F
import catenary.links as L

START = (2.5, 0.0)  # the angle and the angular speed
SPACING = 0.1  # of the observations in time
OBSERVED, SHOWN = 200, 300  # the points to learn from, and those to compare with
NOISE = 0.02
PIECES, PIECE_LENGTH = 32, 12  # in each update


def pendulum(t: float, y: np.ndarray) -> list[float]:
    return [y[1], -np.sin(y[0]) - 0.15 * y[1]]


def solve(network: ct.Link, starts: np.ndarray, points: int) -> ct.Variable:
    """The learnt motion from each of `starts`, of shape (points, starts, 2)."""
    times = SPACING * np.arange(points)
    return ct.func.odeint(lambda t, y: network(y), starts, times, rtol=1e-4, atol=1e-6)


def train(network: ct.Link, observations: np.ndarray, steps: int) -> list[float]:
    optimizer = ct.optimizers.Adam().setup(network)
    optimizer.add_hook(ct.optimizer_hooks.GradientClipping(1.0))

    @ct.compile
    def step(pieces):
        loss = F.mean_squared_error(solve(network, pieces[0], len(pieces)), pieces)
        network.cleargrads()
        loss.backward()
        optimizer.update()
        return loss

    losses = []
    for done in trange(steps, desc="training"):
        optimizer.alpha = 0.01 * (1 - done / steps)
        firsts = np.random.randint(len(observations) - PIECE_LENGTH + 1, size=PIECES)
        losses.append(step(observations[firsts + np.arange(PIECE_LENGTH)[:, None]]).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="the number of updates")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("result"), help="where the plot goes")
    args = parser.parse_args()
    if args.steps < 1 or not 0 <= args.seed < 2**32:
        parser.error("--steps must be at least 1, and --seed from 0 to 2**32 - 1")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        sys.exit(f"error: {problem}")

    np.random.seed(args.seed)
    times = SPACING * np.arange(SHOWN)
    truth = solve_ivp(pendulum, times[[0, -1]], START, t_eval=times, rtol=1e-9, atol=1e-9).y.T
    observations = np.random.normal(truth[:OBSERVED], NOISE).astype(np.float32)
    network = ct.Sequential(L.Linear(2, 32), F.tanh, L.Linear(32, 2))
    losses = train(network, observations, args.steps)

    with ct.no_backprop_mode():
        learnt = solve(network, np.array([START], np.float32), SHOWN).array[:, 0]
    seen, later = (np.sqrt(np.mean(x**2)) for x in np.split(learnt - truth, [OBSERVED]))
    print(f"root-mean-square error: {seen:.3f} where observed, and {later:.3f} afterwards")
    plot(times, truth, observations, learnt, losses, args.out / "neural_ode.png")
    print(f"plot of the motion and the loss: {args.out / 'neural_ode.png'}")


def plot(times, truth, observations, learnt, losses: list[float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.8), layout="constrained")
    motion, phase, history = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    motion.plot(times[:OBSERVED], observations[:, 0], ".", color="C7", label="observed")
    motion.plot(times, truth[:, 0], "k--", linewidth=1, label="true")
    motion.plot(times, learnt[:, 0], label="learnt")
    motion.set(title="The pendulum's angle", xlabel="time")
    motion.legend(frameon=False)
    phase.plot(*observations.T, ".", color="C7")
    phase.plot(*learnt.T)
    phase.set(title="Phase plane", xlabel="angle", ylabel="angular speed")
    history.semilogy(losses, linewidth=0.5)
    history.set(title="Squared error on the pieces", xlabel="update")
    for axes in motion, phase, history:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main()
