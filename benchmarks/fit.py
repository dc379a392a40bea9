"""Fits the benchmarks to a job of any size, or says why one cannot run on it."""

import dataclasses

import jax

import jax_ep
from benchmarks import decode, models
from benchmarks.workload import Workload
from jax_ep.runtime import rendezvous

# Holds each low-latency call of the largest decoding batch in one pass, in domains of any size.
DECODE_BYTES_PER_PEER = 8 << 20
_DECODE_TUNED_RANKS = 8


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def share_experts(work: Workload) -> Workload:
    """Every rank must hold as many."""
    experts = work.experts + -work.experts % jax.device_count()
    if experts != work.experts:
        say(f"  with {experts} experts, since the ranks cannot share {work.experts} evenly")
    return dataclasses.replace(work, experts=experts)


def estimate_workload_bytes(work: Workload) -> int:
    """Eight buffers of rows: inputs, results, and those of calls that are still queued."""
    return 8 * work.capacity * work.hidden * 2


def estimate_model_bytes(model: models.Model) -> int:
    """Five times the parameters: themselves, two programs' gradients, and temporary memory."""
    return 5 * models.LOCAL_EXPERTS * 3 * model.hidden * model.expert_hidden * 2


def lack_of_memory(needed_bytes: int) -> str:
    """The same on all ranks, since one that ran out alone would leave the others waiting."""
    limits = [(jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")]
    if jax.process_count() > 1:
        limits = rendezvous.all_gather("a benchmark", limits[0], jax_ep.Config().timeout_s)
    least = min(filter(None, limits), default=needed_bytes)
    if least >= needed_bytes:
        return ""
    return f"it needs about {needed_bytes / 1e9:.1f} GB, and a rank has {least / 1e9:.1f}"


def lack_of_one_domain() -> str:
    count = len(jax_ep.nvlink_domains() or [()])
    return f"it cuts one NVLink domain in two, and these ranks are in {count}" * (count > 1)


def run_decode(work: Workload) -> None:
    """The low-latency calls' workspace grows with the ranks, and for prefill by gigabytes."""
    if jax.device_count() <= _DECODE_TUNED_RANKS:
        decode.run(work)
        return
    data = dataclasses.replace(work, tokens=max(decode.DECODE_SIZES)).draw()
    decode.restart(jax_ep.Config(workspace_bytes=DECODE_BYTES_PER_PEER * jax.device_count()))
    say("  FP8 dispatch + combine, us: tokens, then the median and the 99th percentile of the")
    say("  low-latency calls, then those of the separate calls")
    for tokens in decode.DECODE_SIZES:
        decode.time_size(dataclasses.replace(work, tokens=tokens), data, num_calls=40)
    say(f"  skipped {decode.PREFILL_SIZES} tokens: too many for so many ranks' workspaces")
    jax_ep.shutdown()
    jax_ep.initialize(jax_ep.Config())
