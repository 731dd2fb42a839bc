"""Triggers, which decide when an extension runs or when training stops.

Start with `schedule.py`. The import rule of `training` applies.
"""
