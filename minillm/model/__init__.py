"""The network, as mathematics. It knows nothing of files, tokenizers, optimizers or hardware.

A line `@twin(...)` above a function names a faster equal in `kernels/`. You can read on as if it were not there.
"""
