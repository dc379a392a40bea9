"""`python -m jax_ep selftest`: the distributed suite and the benchmarks, on any number of hosts.

Each rank has an agent, which starts that rank's JAX process, the worker, once for each stage. The
agents answer to one director, beside rank 0's. Neither computes anything, so both outlive whatever
happens to a worker. They have connections of their own, because JAX's coordination service aborts
the survivors of a failure, and those are the ones that must report it.
"""
