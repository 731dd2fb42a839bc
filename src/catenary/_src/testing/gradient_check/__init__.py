"""Checking gradients against finite differences.

Start with `backward.py`. The import rule of `testing` applies.
"""
