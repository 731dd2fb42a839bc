"""Tracing a step whose arrays are on a GPU.

Start with `devices.py`. The import rule of `compiler/trace` applies.
"""
