"""MNIST and Fashion-MNIST, which share a format."""

from typing import Any

import numpy
from numpy.typing import DTypeLike

from catenary._src.base.arrays import Array
from catenary._src.base.checks import check_choice
from catenary._src.data.datasets.combined import TupleDataset
from catenary._src.data.datasets.idx import read_idx
from catenary._src.data.datasets.sources import PublishedFiles, as_images, chainer_cache

_FILES = [
    f"{split}-{kind}-ubyte.gz"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def _source(name: str, mirrors: list[str], hashes: list[str]) -> PublishedFiles:
    return PublishedFiles(name, mirrors, dict(zip(_FILES, hashes, strict=True)))


MNIST = _source(
    "mnist",
    [
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
    ],
    [
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ],
)
FASHION_MNIST = _source(
    "fashion-mnist",
    [
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ],
    [
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ],
)


def get_mnist(
    withlabel: bool = True,
    ndim: int = 1,
    scale: float = 1.0,
    dtype: DTypeLike | None = None,
    label_dtype: DTypeLike = numpy.int32,
    rgb_format: bool = False,
) -> tuple[Any, Any]:
    """Load the 60,000 training and 10,000 test digits of MNIST (LeCun, Cortes and Burges).

    The files are read from the folder `mnist` in `ct.dataset.get_dataset_root()`, and are
    downloaded if they are not there.

    Args:
        withlabel: Pair each image with its label, from 0 to 9.
        ndim: 1 for images of shape `(784,)`, 2 for `(28, 28)`, or 3 for `(1, 28, 28)`.
        scale: Pixels range from 0 to `scale`. An integer `dtype` needs `scale=255`.
        dtype: The dtype of the images. The default is `config.dtype`.
        label_dtype: The dtype of the labels.
        rgb_format: With `ndim=3`, repeat the channel to give the shape `(3, 28, 28)`.

    Returns:
        `(train, test)`. Each is a `TupleDataset` of `(image, label)`, or without `withlabel` an
        array of images.
    """
    return _get(MNIST, withlabel, ndim, scale, dtype, label_dtype, rgb_format)


def get_fashion_mnist(
    withlabel: bool = True,
    ndim: int = 1,
    scale: float = 1.0,
    dtype: DTypeLike | None = None,
    label_dtype: DTypeLike = numpy.int32,
    rgb_format: bool = False,
) -> tuple[Any, Any]:
    """Load Fashion-MNIST: Zalando's 60,000 training and 10,000 test images of clothes.

    The files are found or downloaded as in `get_mnist`, in the folder `fashion-mnist`.

    Args:
        withlabel: Pair each image with its label, from 0 to 9.
        ndim: 1 for images of shape `(784,)`, 2 for `(28, 28)`, or 3 for `(1, 28, 28)`.
        scale: Pixels range from 0 to `scale`. An integer `dtype` needs `scale=255`.
        dtype: The dtype of the images. The default is `config.dtype`.
        label_dtype: The dtype of the labels.
        rgb_format: With `ndim=3`, repeat the channel to give the shape `(3, 28, 28)`.

    Returns:
        `(train, test)`. Each is a `TupleDataset` of `(image, label)`, or without `withlabel` an
        array of images.
    """
    return _get(FASHION_MNIST, withlabel, ndim, scale, dtype, label_dtype, rgb_format)


def get_fashion_mnist_labels() -> list[str]:
    """Return the names of Fashion-MNIST's ten classes, indexed by label."""
    return "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")


def _get(
    source: PublishedFiles,
    withlabel: bool,
    ndim: int,
    scale: float,
    dtype: DTypeLike | None,
    label_dtype: DTypeLike,
    rgb_format: bool,
) -> tuple[Any, Any]:
    shapes = {1: (784,), 2: (28, 28), 3: (1, 28, 28)}
    check_choice("ndim", ndim, *shapes)

    def split(name: str, files: list[str]) -> Any:
        pixels, labels = _read(source, name, files)
        images = as_images(pixels, shapes[ndim], scale, dtype)
        if rgb_format and ndim == 3:
            images = images.repeat(3, axis=1)
        return TupleDataset(images, labels.astype(label_dtype)) if withlabel else images

    return split("train", _FILES[:2]), split("test", _FILES[2:])


def _read(source: PublishedFiles, split: str, files: list[str]) -> list[Array]:
    # Unpacking drops the suffix, and some programs then put a dot before "idx".
    found = [source.find(name, name[:-3], name[:-3].replace("-idx", ".idx")) for name in files]
    if None in found and (cached := chainer_cache(f"{source.name}/{split}.npz", "x", "y")):
        return cached
    paths = [path or source.download(name) for path, name in zip(found, files, strict=True)]
    images, labels = map(read_idx, paths)
    if images.shape[1:] != (28, 28) or labels.shape != images.shape[:1]:
        raise ValueError(
            f"{paths[0]} has shape {images.shape} and {paths[1]} has {labels.shape}, "
            "where (n, 28, 28) and (n,) are needed"
        )
    return [images, labels]
