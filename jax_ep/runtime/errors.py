"""The package's exception and warnings."""

import warnings
from collections.abc import Iterable

from jax_ep.network.advice import Finding


class CommunicationError(RuntimeError):
    """A rank is missing, or does not agree with the others. The message names it."""


class FallbackWarning(UserWarning):
    """`backend="auto"` or `grouped_matmul` could not use its kernels on an NVIDIA GPU, and why.

    The layers also give it when they have to guess whether an Auto axis splits the tokens.
    """


class SetupWarning(UserWarning):
    """A setting or the network is not as it should be. The message gives the fix."""


def warn_of(findings: Iterable[Finding]) -> None:
    # From one line, so that Python shows each once however many calls lead here.
    for finding in findings:
        warnings.warn(f"jax_ep: {finding}", SetupWarning, stacklevel=1)
