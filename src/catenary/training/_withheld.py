"""What a private run keeps out of its reports: why a value is missing, and loading without it."""

from collections.abc import Callable, Iterable
from typing import Any

from catenary.reporter import DictSummary
from catenary.training._state import is_confidential

#: Tells by its name whether an observed value was made without the training data.
IsPublic = Callable[[str], bool]


def why_missing(key: str, updater: Any) -> str:
    """The end of a message on a value that was not reported, if privacy may be the cause."""
    if not is_confidential(updater):
        return ""
    exact = "reports='exact', which epsilon does not cover"
    if key == "elapsed_time":
        return f". A private run has no such value, unless its PrivateOptimizer has {exact}"
    return (
        ". A private run withholds what its loss reports. Watch an Evaluator's value, or give the "
        f"PrivateOptimizer reports=NoisyLoss(upper) for a noisy 'main/loss', or {exact}"
    )


def public_names(extensions: Iterable[str]) -> IsPublic:
    """Accepts the progress, the rate, and what an extension such as 'validation' has named."""
    prefixes = tuple(f"{name}/" for name in extensions)
    return lambda key: key in ("epoch", "iteration", "lr") or key.startswith(prefixes)


def withhold(part: object, is_public: IsPublic) -> None:
    """Make an extension, a trigger or a summary forget the other values that it has loaded."""
    if isinstance(part, DictSummary):
        part._summaries = {key: x for key, x in part._summaries.items() if is_public(key)}
    elif (method := getattr(part, "_withhold", None)) is not None:
        method(is_public)
