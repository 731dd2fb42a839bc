"""`Classifier`, which wraps a model with its loss and accuracy."""

from collections.abc import Callable
from typing import Any

from catenary._src.functions.loss.cross_entropy import softmax_cross_entropy
from catenary._src.functions.loss.metrics import accuracy
from catenary._src.nn.containers import Chain
from catenary._src.reporting.reporter import report


class Classifier(Chain):
    """A wrapper that computes a model's loss and accuracy, reports both, and returns the loss.

    The values go to `ct.report` under the keys "loss" and "accuracy".

    Args:
        predictor: The model. It receives every argument of a call except the labels.
        lossfun: The loss function, called as `lossfun(prediction, labels)`.
        accfun: The accuracy function, called as `accfun(prediction, labels)`.
        label_key: The position (an int) or the keyword (a str) of the labels among the arguments.
            By default the labels are the last positional argument.

    Attributes:
        y: The prediction of the last call.
        loss: The loss of the last call.
        accuracy: The accuracy of the last call.
        compute_accuracy: Set this to False to skip the accuracy.

    Example:
        >>> model = Classifier(L.Linear(2, initialW=0))
        >>> model(numpy.ones((4, 3), "f"), numpy.array([0, 1, 1, 0], "i"))
        variable(0.6931472)
    """

    compute_accuracy = True

    def __init__(
        self,
        predictor: Callable[..., Any],
        lossfun: Callable[..., Any] = softmax_cross_entropy,
        accfun: Callable[..., Any] = accuracy,
        label_key: int | str = -1,
    ) -> None:
        if not isinstance(label_key, int | str):
            raise TypeError(f"label_key must be an int or a str, not {type(label_key).__name__}")
        super().__init__()
        self.lossfun, self.accfun, self.label_key = lossfun, accfun, label_key
        self.y: Any = None
        self.loss: Any = None
        self.accuracy: Any = None
        with self.init_scope():
            self.predictor = predictor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute and report the loss and the accuracy of one batch.

        Args:
            args: The predictor's positional arguments, and the labels if `label_key` is an int.
            kwargs: The predictor's keyword arguments, and the labels if `label_key` is a str.

        Returns:
            The result of `lossfun`.

        Raises:
            ValueError: There is no argument at `label_key`.
        """
        inputs, key = list(args), self.label_key
        try:
            labels = kwargs.pop(key) if isinstance(key, str) else inputs.pop(key)
        except LookupError:
            raise ValueError(f"no argument holds the labels: label_key is {key!r}") from None
        self.y = self.loss = self.accuracy = None  # frees the last graph before the next is built
        self.y = self.predictor(*inputs, **kwargs)
        self.loss = self.lossfun(self.y, labels)
        report({"loss": self.loss}, self)
        if self.compute_accuracy:
            self.accuracy = self.accfun(self.y, labels)
            report({"accuracy": self.accuracy}, self)
        return self.loss
