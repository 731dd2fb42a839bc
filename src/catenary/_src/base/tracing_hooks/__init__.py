"""The hooks through which eager code cooperates with the compiler.

Start with `tracing.py`. `native.py` runs single array functions as native code, and the other files
hold state that a compiled step shares with derivative passes and with MPI. The import rule of
`base` applies.
"""
