"""Ready-made data sets. Any object with `__len__` and `__getitem__` is a data set.

Start with `TupleDataset`, which pairs inputs with labels, and `TransformDataset`, which adds
preprocessing. `split_dataset` and its variants make training and validation sets. Other classes
read image and text files, and `get_mnist` and `get_cifar10` load standard benchmarks.
"""

import sys as _sys

from catenary._src.base.provenance import publish as _publish
from catenary._src.data.datasets.cifar import get_cifar10, get_cifar100
from catenary._src.data.datasets.combined import (
    ConcatenatedDataset,
    DictDataset,
    TransformDataset,
    TupleDataset,
)
from catenary._src.data.datasets.idx import read_idx
from catenary._src.data.datasets.images import ImageDataset, LabeledImageDataset
from catenary._src.data.datasets.mnist import get_fashion_mnist, get_fashion_mnist_labels, get_mnist
from catenary._src.data.datasets.splits import (
    SubDataset,
    get_cross_validation_datasets,
    get_cross_validation_datasets_random,
    split_dataset,
    split_dataset_n,
    split_dataset_n_random,
    split_dataset_random,
)
from catenary._src.data.datasets.text import TextDataset
from catenary._src.exports import unsupported_names as _unsupported_names

_unsupported_names.explain_missing_names(_sys.modules[__name__])

__all__ = [
    "ConcatenatedDataset",
    "DictDataset",
    "ImageDataset",
    "LabeledImageDataset",
    "SubDataset",
    "TextDataset",
    "TransformDataset",
    "TupleDataset",
    "get_cifar10",
    "get_cifar100",
    "get_cross_validation_datasets",
    "get_cross_validation_datasets_random",
    "get_fashion_mnist",
    "get_fashion_mnist_labels",
    "get_mnist",
    "read_idx",
    "split_dataset",
    "split_dataset_n",
    "split_dataset_n_random",
    "split_dataset_random",
]

_publish(globals())
