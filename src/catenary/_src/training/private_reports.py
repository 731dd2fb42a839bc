"""Values that a private run withholds: explaining their absence, and dropping loaded ones."""

from collections.abc import Callable, Iterable
from typing import Any

from catenary._src.reporting.summary import DictSummary, keep_keys
from catenary._src.training.resume_state import is_confidential

#: A predicate on an observation key: whether the value was computed without the training data.
IsPublic = Callable[[str], bool]


def why_missing(key: str, updater: Any) -> str:
    """Return a suffix for the message about an unreported `key`; '' unless the run is private."""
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
    """Accept the keys 'epoch', 'iteration' and 'lr', and `name/...` for each extension's name."""
    prefixes = tuple(f"{name}/" for name in extensions)
    return lambda key: key in ("epoch", "iteration", "lr") or key.startswith(prefixes)


def withhold(owner: object, is_public: IsPublic) -> None:
    """Remove the loaded values that are not public from an extension, a trigger or a summary."""
    if isinstance(owner, DictSummary):
        keep_keys(owner, is_public)
    elif (method := getattr(owner, "_withhold", None)) is not None:
        method(is_public)
