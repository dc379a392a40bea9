"""The kernels' protocol on host threads. The source is in tests/native."""

import concurrent.futures
import os
import pathlib
import re
import shutil
import subprocess

import pytest

from tests import toolchain
from tests.toolchain import ROOT, run_sanitized

RIG = "tests/native/host_rig.cc"  # The only source that instantiates the protocol.
OTHER_SOURCES = ["tests/native/protocol_test.cc", *toolchain.PROTOCOL_SOURCES]


def in_parallel(function, items, num_threads=None):
    with concurrent.futures.ThreadPoolExecutor(num_threads or os.cpu_count()) as pool:
        return list(pool.map(function, items))


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Returns a program whose rig is compiled with these further flags."""
    objects = {}

    def compile_each(flags):
        directory = tmp_path_factory.mktemp("objects")
        targets = {x: directory / f"{pathlib.Path(x).stem}.o" for x in OTHER_SOURCES}
        in_parallel(
            lambda x: toolchain.compile_with(*flags, "-I.", "-c", x, "-o", targets[x]), targets
        )
        return list(targets.values())

    def link(*rig_flags, sanitized):
        flags = toolchain.THREAD_SANITIZER if sanitized else []
        if sanitized not in objects:
            objects[sanitized] = compile_each(flags)
        path = tmp_path_factory.mktemp("program") / "protocol_test"
        toolchain.compile_with(*flags, *rig_flags, "-I.", RIG, *objects[sanitized], "-o", path)
        return path

    return link


@pytest.fixture(scope="module")
def program(build):
    return build(sanitized=True)


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    return result.stdout + result.stderr


def test_random_layers(program):
    assert run_sanitized(program, "random", "0", "30") == "passed\n"


@pytest.mark.full
def test_random_schedules_across_domains_have_no_race(program):
    assert run_sanitized(program, "schedules", "0", "60") == "passed\n"
    assert run_sanitized(program, "rings", "0", "4") == "passed\n"


@pytest.mark.full
def test_thousands_of_schedules_with_up_to_64_ranks(build):
    fast = build(sanitized=False)
    outputs = in_parallel(
        lambda first: run(fast, "schedules", str(first), "500"), range(0, 2000, 500), 4
    )
    assert outputs == ["passed\n"] * 4


@pytest.mark.full
def test_workers_of_32_lanes(build):
    wide = build("-DJAX_EP_HOST_LANES=32", sanitized=False)
    assert run(wide, "schedules", "0", "15") == "passed\n"
    assert run(wide, "random", "0", "4") == "passed\n"
    assert run(wide, "rings", "0", "1") == "passed\n"


@pytest.mark.full
def test_the_round_trips_of_short_calls(tmp_path):
    """8 ranks: in one domain, and then in four."""
    rig, program = tmp_path / "rig.o", tmp_path / "round_trips"
    toolchain.compile_with("-fsanitize=thread", "-I.", "-c", RIG, "-o", rig)
    sources = ["tests/native/round_trips.cc", *toolchain.PROTOCOL_SOURCES]
    toolchain.compile_with("-I.", rig, *sources, "-Wl,--wrap=memcpy", "-o", program)
    assert run(program).splitlines() == [
        "plan, tokens=1: 1.0 round trips",
        "low_latency_dispatch, tokens=1: 2.0 round trips",
        "low_latency_combine, tokens=1: 2.0 round trips",
        "plan, tokens=128: 1.0 round trips",
        "low_latency_dispatch, tokens=128: 2.0 round trips",
        "low_latency_combine, tokens=128: 2.0 round trips",
        "plan across domains: 2 trips, 12 messages",
        "low_latency_dispatch across domains: 2 trips, 18 messages",
        "low_latency_combine across domains: 3 trips, 18 messages",
    ]


@pytest.mark.full
def test_faults(program):
    cases = [("faults", labels) for labels in ("0000", "0011", "0123", "0001")] + [("setup",)]
    cases.append(("kills", "0", "8"))
    outputs = in_parallel(lambda case: run_sanitized(program, *case), cases, len(cases))
    assert outputs == ["passed\n"] * len(cases)


# A header, an expression in it, and what replaces that.
IN_ANY_DOMAIN = {
    "dispatch pulls early": ("dispatch.h", "worker_.await(sender, flag, num_flags)", "true"),
    "dispatch leaves early": ("dispatch.h", "sync_.await_receipts()", "true"),
    "only one part is awaited": ("dispatch.h", "is_near ? pass_.num_parts : 1", "1"),
    "combine pushes early": ("combine.h", "sync_.await_tables()", "true"),
    "combine sums early": (
        "combine.h",
        "worker_.await_near(sum.flag, /*and_self=*/false, num_flags)",
        "true",
    ),
    "pushed weights are read early": ("combine.h", "await_pushed_weights(sum)", "true"),
    "plan leaves early": ("plan.h", "sync_.await_receipts()", "true"),
    "staged ids are read early": ("plan.h", "!is_own && !sync_.await_tables()", "false"),
    "tags are ignored": ("tagged_words.h", "seen[i] >> kValueBits != tag", "false"),
    "counts are scanned early": (
        "plan.h",
        "worker_.await_phase(Phase::kCount, counts_.num_rows())",
        "true",
    ),
    "decode places early": ("low_latency.h", "!planner_.await_counts()", "false"),
    "decode pulls early": ("low_latency.h", "dispatcher_.await_chunk(home, chunk)", "true"),
    "decode clears early": ("low_latency.h", "worker_.await_phase(Phase::kSummarize, 1)", "true"),
    "decode leaves early": ("low_latency.h", "sync_.collect_receipts()", "void()"),
    "flags release nothing": (
        "group.h",
        "SystemAtomic::release(word(owner, offset), value)",
        "SystemAtomic::poke(word(owner, offset), value)",
    ),
}
ACROSS_DOMAINS = {
    "tables are put without a hello": ("peer_sync.h", "worker_.await(gateway, kHelloFlag)", "true"),
    "tables are announced early": (
        "peer_sync.h",
        "worker_.await_each(group_.num_guests(), guest, kTablesFlag, layout.num_slices)",
        "true",
    ),
    "sources are reused early": ("worker.h", "await_owed_receipts(call)", "true"),
    "receipts are sent early": (
        "peer_sync.h",
        "await_receipts() && await_tables()",
        "await_tables()",
    ),
    "dots go home early": (
        "peer_sync.h",
        "worker_.await_near(kReceiptFlag, /*and_self=*/true)",
        "true",
    ),
    "dots are read early": (
        "peer_sync.h",
        "worker_.await_each(group_.num_gateways(), gateway, kDotsFlag)",
        "true",
    ),
    "a parcel is put without a hello": ("dispatch.h", "worker_.await(target, kHelloFlag)", "true"),
    "a parcel is put half packed": (
        "dispatch.h",
        "worker_.await(group_.rank, pass_.flag(chunk), pass_.num_parts)",
        "true",
    ),
    "a gateway forwards early": ("dispatch.h", "worker_.await(home, pass_.flag(chunk))", "true"),
    "combine reads parcels early": (
        "combine.h",
        "worker_.await_each(route().num_targets(), target, pass_.flag(sum.chunk))",
        "true",
    ),
    "flags have a single buffer": ("layout.h", "Stamp::epoch(stamp) & 1", "0"),
    "parcels have a single buffer": (
        "staging.h",
        "chunk * pass_.chunk_tokens * layout_.parcel_rows_per_token",
        "0",
    ),
    "guests have a single landing": ("staging.h", "int64_t{index} * pass_.tokens.size()", "0"),
}
WITH_RINGS = {"a guest's inbox is reused early": ("combine.h", "await_free_inbox(sum)", "true")}
SABOTAGE = IN_ANY_DOMAIN | ACROSS_DOMAINS | WITH_RINGS


@pytest.fixture(scope="module")
def broken(build, tmp_path_factory):
    """One program with every sabotage, of which the variable SABOTAGE turns one on."""
    root = tmp_path_factory.mktemp("headers")
    directory = shutil.copytree(ROOT / "xla_ffi/protocol", root / "xla_ffi/protocol")
    for number, (header, original, replacement) in enumerate(SABOTAGE.values()):
        text = (directory / header).read_text()
        pattern = r"\s+".join(map(re.escape, original.split()))
        text, count = re.subn(pattern, rf"(sabotage == {number} ? {replacement} : \g<0>)", text)
        assert count == 1, original
        (directory / header).write_text(text)
    switch = root / "switch.h"
    switch.write_text('#include <cstdlib>\nconst int sabotage = atoi(getenv("SABOTAGE"));\n')
    return build("-w", "-include", switch, "-I", root, sanitized=True)


@pytest.mark.parametrize("name", [*SABOTAGE, "nothing is changed"])
@pytest.mark.full
def test_the_test_notices_when(name, broken, monkeypatch):
    monkeypatch.setenv("SABOTAGE", str(list(SABOTAGE).index(name) if name in SABOTAGE else -1))
    if name not in SABOTAGE:
        assert run_sanitized(broken, "schedules", "0", "5") == "passed\n"
        return
    mode = "random" if name in IN_ANY_DOMAIN else "rings" if name in WITH_RINGS else "schedules"
    # An overwritten flag corrupts nothing, but is waited for in vain, so that wait is cut short.
    # The others keep the usual timeout: on a busy machine, sound code waits for seconds too.
    is_lost_flag = name == "flags have a single buffer"
    output = run_sanitized(broken, mode, "0", "400", *(["3"] if is_lost_flag else []))
    assert re.search("failed on rank" if is_lost_flag else "data race|differs at|outlived", output)
