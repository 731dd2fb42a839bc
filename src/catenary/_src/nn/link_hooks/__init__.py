"""The ready-made link hooks: spectral normalisation, and a timer.

Start with `timer.py`. The import rule of `nn` applies.
"""
