"""`create_multi_node_evaluator`: averaging an evaluator's results over all ranks' shards."""

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from catenary._src.autograd.variable import as_array
from catenary._src.base.devices import CPU
from catenary._src.data.datasets.splits import SubDataset
from catenary._src.data.iterators.serial import BatchIterator
from catenary._src.distributed.communicator import Communicator, checked_communicator
from catenary._src.distributed.datasets import borrowed_position
from catenary._src.training.extensions.evaluator import result_weights
from catenary._src.training.updater import iterators_of, set_iterators

_Evaluator = TypeVar("_Evaluator")


def create_multi_node_evaluator(
    actual_evaluator: _Evaluator, communicator: Communicator
) -> _Evaluator:
    """Make an evaluator return, on every rank, the mean of the results of all ranks.

    Every rank must run the evaluator. All examples have equal weight, as in one process, and an
    example that `scatter_dataset` duplicated as padding is left out. For a result of your own
    `evaluate` method, a rank is weighted by the length of its main iterator's data set.

    Args:
        actual_evaluator: An `Evaluator` of this rank's shard, or any object whose `evaluate()`
            returns a dict of means. It is changed in place.
        communicator: The communicator from `create_communicator`.

    Returns:
        `actual_evaluator` itself.
    """
    channel, evaluator = checked_communicator(communicator)._channel, actual_evaluator
    if not callable(evaluate_here := getattr(evaluator, "evaluate", None)):
        raise TypeError(f"a {type(evaluator).__name__} is no evaluator: it has no `evaluate`")
    if iterators := iterators_of(evaluator):
        set_iterators(evaluator, {key: _unpadded(each) for key, each in iterators.items()})

    def own_result() -> dict[str, tuple[Any, float]]:
        """Evaluate this rank's shard, and pair each mean with its weight."""
        result = evaluate_here()
        iterator = iterators_of(evaluator).get("main")
        data: Any = getattr(iterator, "dataset", iterator)
        size = len(data) if hasattr(data, "__len__") else 1
        weights = result_weights(evaluator)
        return {
            key: (CPU.send(as_array(value)), weights.get(key, size))
            for key, value in result.items()
        }

    def evaluate() -> dict[str, Any]:
        return _means(channel.gather("evaluating", own_result))

    vars(evaluator)["evaluate"] = evaluate
    return evaluator


def _unpadded(iterator: Any) -> Any:
    """Return `iterator`, or a copy that skips the borrowed example if its data set has one."""
    if not isinstance(iterator, BatchIterator):
        return iterator
    dataset = iterator.dataset
    if (borrowed := borrowed_position(dataset)) is not None:
        order = [*range(borrowed), *range(borrowed + 1, len(dataset)), borrowed]
        iterator = copy.copy(iterator)
        iterator.dataset = SubDataset(dataset, 0, len(dataset) - 1, order)
        iterator.reset()
    return iterator


def _means(results: Sequence[Mapping[str, tuple[Any, float]]]) -> dict[str, Any]:
    columns = collections.defaultdict(list)
    for result in results:
        for key, (value, weight) in result.items():
            if weight:
                columns[key].append((value.astype(float), weight))
    return {
        key: sum(value * weight for value, weight in column) / sum(weight for _, weight in column)
        for key, column in columns.items()
    }
