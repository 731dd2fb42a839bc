"""Load damaged files, with little memory to spare. The working folder is written to.

    python -m tests.fuzz.run [--cases N] [--seconds S] [--first SEED] FORMAT...

It prints a line of JSON for each format, with the first seed that gave each kind of fault. After a
crash or a hang, the file `seed` names the case.
"""

import argparse
import collections
import faulthandler
import json
import random
import resource
import signal
import time
import traceback
import warnings
from pathlib import Path

import numpy as np

from tests.fuzz.formats import FORMATS

SPARE_BYTES = 256 << 20
#: A load that takes this many CPU-seconds is a hang, and ends the process.
BREAK_EVEN = 20
#: What NumPy rightly says of files from its past.
OLD_FILES = "Data type alias 'a'|.*created on Python 2"


def cap_memory():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, resource.RLIM_INFINITY))


def differing(found, expected):
    def facts(x):
        return np.shape(x), np.asarray(x).dtype, np.asarray(x).tobytes()

    return [key for key, x in expected.items() if key not in found or facts(found[key]) != facts(x)]


def outcome(form, seed):
    """'loaded', 'refused', or a fault's kind and details."""
    data, expected = form.make(random.Random(seed))
    path = Path(form.name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    target = form.target()
    before = form.state(target)
    try:
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", OLD_FILES)
            form.load(str(path), target)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}"
        if not isinstance(error, form.errors) or str(path) not in str(error):
            return kind, str(error)[:200]
        after = form.state(target)
        changed = differing(after, before) or differing(before, after)
        return (f"a change despite {kind}", changed) if changed else ("refused", None)
    changed = expected and differing(form.state(target), expected)
    return ("other values, and no error", changed) if changed else ("loaded", None)


def fuzz(name, form, seeds, seconds):
    counts, faults, end = collections.Counter(), {}, time.process_time() + seconds
    for seed in seeds:
        if time.process_time() > end:
            break
        Path("seed").write_text(f"{name} {seed}")
        signal.setitimer(signal.ITIMER_PROF, BREAK_EVEN)
        kind, details = outcome(form, seed)
        counts[kind] += 1
        if details is not None:
            faults.setdefault(kind, [seed, details])
    return {"format": name, "counts": counts, "faults": faults}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+", choices=FORMATS)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=10**9)
    parser.add_argument("--seconds", type=float, default=np.inf)
    options = parser.parse_args()
    faulthandler.enable()
    forms = {name: FORMATS[name]() for name in options.formats}
    cap_memory()
    for name, form in forms.items():
        seeds = range(options.first, options.first + options.cases)
        print(json.dumps(fuzz(name, form, seeds, options.seconds)), flush=True)


if __name__ == "__main__":
    main()
