"""Running a loss on each example of a batch, with no state passing between examples.

Start with `chunk_variants.py`, which traces and compiles the loss, and `chunking.py`, which cuts
the batch. `isolation.py` is the eager loop, and `tripwires.py` refuses other reads of private data.
The import rule of `compiler/per_example` applies.
"""
