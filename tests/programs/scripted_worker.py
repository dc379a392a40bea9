"""Stands for selftest's worker, without JAX, so that a test can afford dozens of ranks.

It logs its order and its environment. `SCRIPT` maps a rank to what it does in the second test.
"""

import json
import os
import socket
import sys
import time

order = json.loads(sys.argv[2])
stream = socket.socket(fileno=int(sys.argv[1])).makefile("rw")
action = json.loads(os.environ.get("SCRIPT", "{}")).get(str(order["rank"]), "")
print(json.dumps({"order": order, "environment": dict(os.environ)}))


def send(kind, **fields):
    print(json.dumps({"kind": kind, **fields}), file=stream, flush=True)


def listen(location):
    for line in stream:
        kind = json.loads(line)["kind"]
        if kind == "go":
            return
        if kind == "stop":
            break
        send("located", location=location)
    print(f"left {location}")
    sys.exit(1)


def wait_for(step):
    send("waiting", step=step)
    listen("between tests")


def run_test(name, action=""):
    wait_for(f"file::{name if action != 'differ' else 'test_other'}")
    if action == "exit":
        sys.exit(0)
    if action.startswith("in "):
        listen(action)
    time.sleep(0.5 * (action == "dawdle"))
    outcome = action if action in ("failed", "skipped") else "passed"
    backend = order["options"]["backend"] or ("xla" if order["gpu"] is None else "cuda")
    send("tested", outcome=outcome, backend=backend, reason="no reason")
    if outcome == "failed":
        send("failed", message="wrong rows")


send("connected", device="a pretended device", domains=[order["group"]])
if order["options"]["parts"] == ["suite"]:
    send("collected", count=3)
    run_test("test_first", action if action == "skipped" else "")
    run_test("test_second", action)
    run_test("test_third", action if action == "skipped" else "")
else:
    for part in order["options"]["parts"]:
        wait_for(part)
        if order["rank"] == order["group"][0]:
            send("printed", line=f"  a figure from {len(order['group'])}")
        send("timed")
wait_for("shutdown")
