"""Turning Python into machine code, and running it on threads.

Start with `builder.py`: a kernel emits LLVM IR through a `Builder`, with the numbers of `values.py`
and the addresses of `pointers.py`. `kernel.py` compiles it for a `target.py` CPU, or finds it in
`cache.py`. `call.py` describes its arguments. `team.py` shares its tasks among the threads of
`native_pool.py` or `openmp.py`, and `streams.py` runs many calls as one. `cpus.py` says how many
threads there should be, within the limits that `cgroups.py` reads.
"""
