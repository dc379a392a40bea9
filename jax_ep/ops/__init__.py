"""The operations, as JAX primitives, and the rules that all of them share.

## Shapes and errors

R is the number of ranks on the expert axis, T the tokens per rank, K top-k, E the number of
experts, H the hidden size and F an expert's width. An entry is one of a token's K choices.

Inside a `jax.shard_map` over the expert axis, the operations see one rank's arrays, which have the
shapes given in this reference. Outside it they take global arrays.

Wrong shapes, dtypes and axis names raise `ValueError` or `TypeError` at trace time. So does a NumPy
integer that JAX would cut to 32 bits, but JAX cuts the arguments of your own `jit` before we see
them. Shapes must be static, also under `jax.export`, which refuses the kernels' custom calls by
default.

## Global arrays

Under `jax.set_mesh`, outside a `shard_map` over `axis_name`, every operation takes global arrays,
with or without `jit`. Explicit axes are read from the arrays' types. Auto axes do not show in
types, so name them in `token_axes` and `hidden_axes`. `plan`, `low_latency_dispatch` and the layers
take those keywords, and a plan remembers them. Arrays that are split in another way are resharded.

    jax.set_mesh(jax.make_mesh((2, 4, 2), ("data", "ep", "tensor"), (AxisType.Auto,) * 3))
    plan = jax_ep.plan(
        expert_ids, num_experts=64, axis_name="ep", token_axes=("data", "ep"), hidden_axes="tensor"
    )
    y = jax_ep.combine(jax_ep.dispatch(x, plan), plan, weights)  # P(("data", "ep"), "tensor")

Token axes other than `axis_name` form D independent groups, and without any, D is 1. T is one
device's share of the tokens. Except in the layers, the tokens must divide among the devices.

| array | global shape |
|---|---|
| `x`, `expert_ids`, `weights` and the result of `combine` | [D * R * T, ...] |
| Rows | [D * R * capacity, ...]: each rank's rows with their own tail, group by group |
| `group_sizes` and `expert_counts` | [D * E], in the same order |
| `num_dropped` and `num_invalid` | Scalar totals over all ranks, which cost an all-reduce if read |

Since each rank's rows have a tail, `lax.ragged_dot` on global rows pairs them with the wrong
experts. Use `moe`, or `grouped_matmul` with `axis_name`, which takes a matrix for each element of
`group_sizes`. In FP8, each device's share of the channels must be a multiple of 128.

## Transformations

The operations work under `jit`, `grad` to any order, `jvp`, `vmap`, `scan`, `checkpoint` and
`shard_map(check_vma=True)`, except where a function says otherwise. The same inputs give the same
bits on every run of a backend, whatever the tuning settings.

`vmap` makes one exchange for each member of the batch. If the members share a plan and their rows
together are at most 8 KiB wide, they share one exchange too.

In a profile or the HLO, look for the scopes `jax_ep_plan`, `jax_ep_dispatch`, `jax_ep_experts`,
`jax_ep_combine` and `jax_ep_lend`.

## Backends

- `"cuda"` runs our kernels, on NVIDIA GPUs of compute capability 8.0 or later. For R > 1 it needs
  either one process per GPU and `initialize()`, or one process in all. It sends each token once to
  each rank that serves it, and once to each NVLink domain. Its working memory is the workspace.
- `"xla"` runs anywhere, and needs no set-up. It sends every token to every rank, and its working
  memory is a few arrays of R * T rows.
- `"auto"` picks when the program is compiled. On an NVIDIA GPU where it cannot use the kernels, it
  gives one `FallbackWarning` with the reason. `"cuda"` raises `RuntimeError` there instead, and on
  any other platform. A call with no tokens needs no backend.

The kernels take up to 256 ranks, of which 128 may be in one NVLink domain, K up to 128, E up to
16,384, T * K up to 2^30, and 16 MiB per token. Both backends number rows in int32.

## Workspace size

The workspace is the memory on each GPU that its peers read and write. Within one NVLink domain, and
with B bytes per token on the wire, a dispatch needs about T * B bytes of it, and a combine
min(R - 1, K) * T * B. Flags add 36 KiB for each process of the job. The default holds 4096 tokens
of 7168 bfloat16 channels at top-8 on any number of ranks. Across domains it takes more, as
docs/benchmarks.md#projections shows.

A larger dispatch or combine runs by itself in several passes, each with some of the tokens. A pass
must hold 256 tokens, or 64 across domains, and `plan` and `low_latency_dispatch` must hold all of
theirs. Otherwise compiling raises a `ValueError` that gives the size needed.
"""
