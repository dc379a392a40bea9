"""The warning about a jax that is newer than any that we have tested."""

import functools

import jax

from jax_ep.network.advice import Finding
from jax_ep.runtime import errors

NEWEST_TESTED = (0, 12)
# How the warning starts, as a pattern for the filters of the programs that test a new jax.
UNTESTED = r"jax_ep. jax \S+ is newer than"


@functools.cache
def warn_once_if_untested() -> None:
    if jax.__version_info__[:2] <= NEWEST_TESTED:
        return
    major, minor = NEWEST_TESTED
    finding = Finding(
        f"jax {jax.__version__} is newer than {major}.{minor}, the newest that this release was "
        "tested with, and may have changed private modules that we use.",
        f'If anything fails, upgrade jax_ep or install "jax<{major}.{minor + 1}". '
        "`python -m jax_ep selftest` tests this installation.",
    )
    errors.warn_of([finding])
