"""Finding every place that a step can reach, by walking from its function and its arguments.

Start with `slots.py`, which defines the result, and then read `discovery.py`. The import rule of
`compiler/capture` applies.
"""
