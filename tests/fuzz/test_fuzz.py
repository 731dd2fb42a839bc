"""A damaged file loads, or gives a clean error that names it and changes nothing.

CATENARY_FUZZ_MINUTES sets the CPU time of each slow run, and CATENARY_FUZZ_SEED its first seed.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")

#: The seconds for each format. The last four are parsed by other libraries.
SECONDS = {"idx": 20, "params": 20, "npz": 20, "hdf5": 4, "cifar": 4, "safetensors": 4, "shards": 4}


def fuzz(folder, names, *options):
    paths = [str(Path(__file__).parents[2]), *sys.path]
    done = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.run", *names, *map(str, options)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    last_case = [path.read_text() for path in folder.glob("seed")]
    assert done.returncode == 0, f"{last_case}\n{done.stderr}"
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert {report["format"]: report["faults"] for report in reports} == {n: {} for n in names}
    for report in reports:  # the damage is neither always harmless nor always fatal
        assert report["counts"].keys() == {"loaded", "refused"}


def test_the_first_cases_of_each_format(tmp_path):
    fuzz(tmp_path, SECONDS, "--cases", 260)


@pytest.mark.slow
@pytest.mark.parametrize("name", SECONDS)
def test_many_more_cases(name, tmp_path):
    seconds = 60 * float(os.environ.get("CATENARY_FUZZ_MINUTES", 0)) or SECONDS[name]
    first = os.environ.get("CATENARY_FUZZ_SEED", 260)
    fuzz(tmp_path, [name], "--seconds", seconds, "--first", first)
