"""Evaluating on all ranks' shards."""

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from catenary._autograd.variable import as_array
from catenary._backend.devices import CPU
from catenary.datasets._splits import SubDataset
from catenary.distributed._communicator import Communicator, checked_communicator
from catenary.distributed._datasets import borrowed_position
from catenary.iterators._serial import Batches

_Evaluator = TypeVar("_Evaluator")


def create_multi_node_evaluator(
    actual_evaluator: _Evaluator, communicator: Communicator
) -> _Evaluator:
    """Make an evaluator give, on every rank, the means of all ranks' results. It is returned.

    A rank counts by the number of examples in its main iterator's data set, and only for the keys
    that it reports. An example that its shard has borrowed is left out. Every rank must run the
    evaluator.
    """
    channel, evaluator = checked_communicator(communicator)._channel, actual_evaluator
    if not callable(evaluate_here := getattr(evaluator, "evaluate", None)):
        raise TypeError(f"a {type(evaluator).__name__} is no evaluator: it has no `evaluate`")
    if iterators := getattr(evaluator, "_iterators", None):
        vars(evaluator)["_iterators"] = {key: _unpadded(each) for key, each in iterators.items()}

    def own_result() -> tuple[int, dict[str, Any]]:
        result = {key: CPU.send(as_array(value)) for key, value in evaluate_here().items()}
        iterator = getattr(evaluator, "_iterators", {}).get("main")
        data = getattr(iterator, "dataset", iterator)
        return len(data) if hasattr(data, "__len__") else 1, result  # type: ignore[arg-type]

    def evaluate() -> dict[str, Any]:
        return _means(channel.gather("evaluating", own_result))

    vars(evaluator)["evaluate"] = evaluate
    return evaluator


def _unpadded(iterator: Any) -> Any:
    """If need be, a copy that reads only the examples that no other rank has."""
    if not isinstance(iterator, Batches):
        return iterator
    dataset = iterator.dataset
    if (borrowed := borrowed_position(dataset)) is not None:
        order = [*range(borrowed), *range(borrowed + 1, len(dataset)), borrowed]
        iterator = copy.copy(iterator)
        iterator.dataset = SubDataset(dataset, 0, len(dataset) - 1, order)
        iterator.reset()
    return iterator


def _means(results: Sequence[tuple[int, Mapping[str, Any]]]) -> dict[str, Any]:
    columns = collections.defaultdict(list)
    for size, result in results:
        for key, value in result.items() if size else ():
            columns[key].append((size, value.astype(float)))
    return {
        key: sum(size * value for size, value in column) / sum(size for size, _ in column)
        for key, column in columns.items()
    }
