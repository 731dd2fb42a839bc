"""Building blocks for data sets and iterators: base classes, batch converters and downloads.

Subclass `DatasetMixin` to write a data set. `concat_examples` turns a list of examples into arrays.
Ready-made data sets are in `ct.datasets`, and iterators are in `ct.iterators`.
"""

from catenary._src.base.provenance import publish as _publish
from catenary._src.data.base import DatasetMixin, Iterator
from catenary._src.data.convert import concat_examples, converter, to_device
from catenary._src.data.download import (
    cached_download,
    get_dataset_directory,
    get_dataset_root,
    set_dataset_root,
)

__all__ = [
    "DatasetMixin",
    "Iterator",
    "cached_download",
    "concat_examples",
    "converter",
    "get_dataset_directory",
    "get_dataset_root",
    "set_dataset_root",
    "to_device",
]

_publish(globals())
