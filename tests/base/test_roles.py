"""The marker nearest to a piece of the library tells the compiler how to treat it."""

import pytest

import catenary as ct
from catenary._src.base.provenance import Role, role_of

ROLES = [
    (ct.links.Linear, Role.PURE),
    (ct.iterators.SerialIterator, Role.IMPURE),  # by its package
    (ct.datasets.TupleDataset, Role.PURE),  # by its module, in an impure package
    (ct.datasets.SubDataset, Role.PURE),  # by its own marker, in an impure package
    (ct.datasets.SubDataset.get_example, Role.PURE),
    (ct.datasets.split_dataset_random, Role.IMPURE),
    (type(ct.compile(abs)), Role.COMPILER),
    (dict, None),
    ("catenary_extras.layers", None),
]


@pytest.mark.parametrize(("code", "role"), ROLES)
def test_the_innermost_marker_decides(code, role):
    assert role_of(code) is role
