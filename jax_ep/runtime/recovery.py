"""With `on_failure="continue"`, a thread by which a group's survivors agree on whom they have lost.

Each posts to JAX's coordinator whom its kernels blame, and how many programs it has begun. The
first decision that reaches the coordinator holds for all. xla_ffi/runtime/recovery.h acts on it.
"""

import atexit
import contextlib
import json
import threading
import time
from typing import Any, NamedTuple

import jax

from jax_ep import _compat
from jax_ep.runtime import rendezvous
from jax_ep.runtime.config import Config

MOST_LOSSES = 3
TIMEOUTS_FOR_QUEUED_WORK = 10  # After a loss. Each further one takes up to two.
_ALIGNMENT = 1024  # kStagingAlignment.
_OWN_LOOK_S, _OTHERS_LOOK_S = 0.02, 0.5  # Between looks at this process, and at the coordinator.
_LEAST_PATIENCE_S = 4 * _OTHERS_LOOK_S


class Post(NamedTuple):
    """One process's account. Its kernels need not have failed.

    Attributes:
        first_program: The first that it has not begun.
        is_final: Whether the failure is of a kind that no silent rank can cause.
        blamed: The processes that stayed silent.
        overdue: Those that it awaited for most of the timeout.
    """

    first_program: int
    failure: str
    is_final: bool
    blamed: list[int]
    overdue: list[int]


class Decision(NamedTuple):
    """With none lost, the failure is final."""

    lost: list[int]
    first_program: int
    failure: str


def count_regions(config: Config) -> int:
    return 1 + MOST_LOSSES if config.on_failure == "continue" else 1


def region_bytes(config: Config) -> int:
    """What one operation may use of the workspace."""
    count = count_regions(config)
    size = config.workspace_bytes // count
    return size if count == 1 else size - size % _ALIGNMENT


class Watcher:
    """Runs from its creation until `stop`. All processes must create theirs together."""

    def __init__(self, extension: Any, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.lost: set[int] = set()
        self._extension, self._num_losses = extension, 0
        self._directory = rendezvous.reserve_directory()
        self._is_stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="jax_ep recovery", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # It runs before JAX's own handler closes the client.

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._is_stopping.set()
        self._thread.join(self.timeout_s)

    def _run(self) -> None:
        try:
            while (directory := self._await_failure()) and self._agree(directory):
                self._num_losses += 1
        except jax.errors.JaxRuntimeError as error:
            self._extension.give_up(
                f"ranks can be lost only while JAX's coordinator on process 0 answers: {error}"
            )

    def _await_failure(self) -> str:
        """Returns where the group agrees on it, or "" if it is time to stop."""
        next_look = 0.0
        while not self._is_stopping.wait(_OWN_LOOK_S):
            group, failure, *_ = self._extension.recovery_status()
            if not group:
                continue
            directory = f"{self._directory}{min(group)}/{self._num_losses}/"
            if failure:
                return directory
            # The others may have failed in an exchange that this process completed.
            if time.monotonic() >= next_look:
                if _read(directory):
                    return directory
                next_look = time.monotonic() + _OTHERS_LOOK_S
        return ""

    def _agree(self, directory: str) -> bool:
        """Returns whether this process goes on."""
        client, process = _compat.coordination_client(), jax.process_index()
        first_program = self._extension.pause()
        group, failure, is_loss, blamed, overdue = self._extension.recovery_status()
        own = Post(first_program, failure, bool(failure) and not is_loss, [*blamed], [*overdue])
        client.key_value_set(f"{directory}{process}", json.dumps(own))

        deadline = time.monotonic() + max(self.timeout_s, _LEAST_PATIENCE_S)
        while "decision" not in (posts := _read(directory)):
            heard = {int(sender): Post(*fields) for sender, fields in posts.items()}
            decision = decide(set(group) - self.lost, heard, time.monotonic() > deadline)
            if decision is not None:
                with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another's came first.
                    client.key_value_set(f"{directory}decision", json.dumps(decision))
            elif self._is_stopping.wait(_OWN_LOOK_S):
                return False
        return self._follow(Decision(*posts["decision"]))

    def _follow(self, decision: Decision) -> bool:
        cause, lost = decision.failure, set(decision.lost)
        if not lost:
            self._extension.give_up(cause)
        elif jax.process_index() in lost:
            self._extension.give_up(f"the others have gone on without this process, after: {cause}")
        elif self._num_losses == MOST_LOSSES:
            self._extension.give_up(
                f"a group can lose ranks on at most {MOST_LOSSES} occasions, and now: {cause}"
            )
        else:
            self.lost |= lost
            self._extension.resume(lost, decision.first_program)
            return True
        return False


def decide(living: set[int], posts: dict[int, Post], is_time_up: bool) -> Decision | None:
    """None while a process that nobody blames may yet post."""
    if final := [post.failure for post in posts.values() if post.is_final]:
        return Decision([], 0, final[0])
    blamed = living & {process for post in posts.values() for process in post.blamed}
    silent = living - blamed - posts.keys()
    if silent and not is_time_up:
        return None
    # A rank that turns up just after the timeout is not blamed. But a plan may then be right on
    # some ranks and poisoned on others, and only a loss makes the kernels refuse it.
    awaited = {process for post in posts.values() for process in post.overdue}
    lost = blamed | silent or {process for process in awaited if not posts[process].overdue}
    first_program = max((posts[process].first_program for process in living - lost), default=0)
    # A survivor's account of it, if there is one.
    witness = min(posts, key=lambda process: (not posts[process].failure, process in lost))
    return Decision(sorted(lost), first_program, posts[witness].failure)


def _read(directory: str) -> dict[str, Any]:
    entries = _compat.coordination_client().key_value_dir_get(directory)
    return {key.rpartition("/")[2]: json.loads(text) for key, text in entries}
