"""`GradientMonitor`, the hook that records gradients and diagnoses them.

Start with `monitor.py`. The import rule of `optim` applies.
"""
