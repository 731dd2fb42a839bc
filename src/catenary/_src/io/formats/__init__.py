"""The file formats: npz, HDF5 and safetensors.

Start with `npz.py`. Each format supplies a reader to the shared `deserializer.py`. The import rule
of `io` applies.
"""
