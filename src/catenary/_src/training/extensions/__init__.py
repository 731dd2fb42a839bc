"""The ready-made extensions: evaluation, logs, snapshots and schedules.

Start with `evaluator.py` or `reports.py`. The import rule of `training` applies.
"""
