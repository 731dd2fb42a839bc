"""Matrix products, einsum, and functions of whole matrices.

Start with `products.py`, whose `MatMul` node the other files build on. The import rule of
`functions` applies.
"""
