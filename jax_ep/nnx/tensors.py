"""Which of a checkpoint's tensors hold each parameter of one layer's block, and in what form."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ep.backends import fp8
from jax_ep.backends.interface import FP8_GROUP
from jax_ep.nnx.checkpoint import Checkpoint, CheckpointError
from jax_ep.nnx.families import Arguments

# Gives a parameter, or one expert's if it has that index. A matrix is [outputs, inputs].
Reader = Callable[..., np.ndarray]
Readers = dict[str, Reader]
Shape = tuple[int, ...]
SCALES = "_scales"  # Ends the name of an FP8 matrix's scales.

_BLOCK = re.compile(r"(?:.*\.)?layers\.(\d+)\.(?:mlp|block_sparse_moe)\.")
_ROUTERS = ["gate.weight", "router.weight", "router.layer.weight"]
_STEMS = {"gate": ["gate_proj", "w1"], "up": ["up_proj", "w3"], "down": ["down_proj", "w2"]}
_FLOATS = [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64]

_MXFP4_GROUP = 32
# The two E2M1 values in each byte. The low half comes first.
_NIBBLES = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)
_BYTES = np.stack([np.tile(_NIBBLES, 16), np.repeat(_NIBBLES, 16)], axis=1)


def find_readers(checkpoint: Checkpoint, layer: int, arguments: Arguments) -> dict[str, Readers]:
    """By the names in `MoE`. It checks which tensors there are, and readers check their shapes."""
    block = _Block(checkpoint, layer)
    num_experts, hidden, width = (arguments[key] for key in ("num_experts", "hidden", "width"))
    found = {"router": {"kernel": block.tensor(block.choose(_ROUTERS), (num_experts, hidden))}}
    if "bias_speed" in arguments:
        found["router"]["balance"] = block.tensor("gate.e_score_correction_bias", (num_experts,))
    if shared_width := arguments.get("shared_width"):
        found["shared"] = _read_mlp(block, "shared_experts.", hidden, shared_width)
    if "use_bias" in arguments:
        found["router"]["bias"] = block.tensor("router.bias", (num_experts,))
        found["experts"] = _read_interleaved(block, num_experts, hidden, width)
    elif any(re.match(r"experts\.\d", name) for name in block.names):
        found["experts"] = _read_listed(block, num_experts, hidden, width)
    else:
        found["experts"] = _read_stacked(block, num_experts, hidden, width)
    block.check_all_are_used()
    return found


class _Block:
    """One layer's tensors, by their names within the block."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        self._checkpoint, self._prefix = checkpoint, _find_prefix(checkpoint, layer)
        ours = (name for name in checkpoint.files if name.startswith(self._prefix))
        self.names = {name.removeprefix(self._prefix) for name in ours}
        self._unused, self._kinds = set(self.names), set(map(_of_any_expert, self.names))

    def choose(self, names: Sequence[str]) -> str:
        """The first that exists, or else the first."""
        return next((name for name in names if name in self.names), names[0])

    def tensor(self, name: str, shape: Shape, dtypes: Sequence[Any] = _FLOATS) -> Reader:
        whole = self._prefix + name
        self._checkpoint.locate(whole)
        self._unused.discard(name)

        def read(*index: int) -> np.ndarray:
            array = self._checkpoint.read(whole)
            if array.shape != shape:
                raise CheckpointError(
                    f"{whole} has shape {array.shape}; config.json makes it {shape}"
                )
            if array.dtype == jnp.float8_e4m3fn and array.dtype not in dtypes:
                raise CheckpointError(f"{whole} is in FP8, but {whole}_scale_inv is missing")
            if array.dtype not in dtypes:
                wanted = " or ".join(np.dtype(dtype).name for dtype in dtypes)
                raise CheckpointError(f"{whole} has dtype {array.dtype}; it must be {wanted}")
            return array[index]

        return read

    def matrix(self, key: str, name: str, shape: Shape) -> Readers:
        """In floats, or in FP8 with a scale for each block. All experts' must be alike."""
        if _of_any_expert(f"{name}_scale_inv") not in self._kinds:
            return {key: self.tensor(name, shape)}
        blocks, dtypes = fp8.count_blocks(shape, FP8_GROUP), [*_FLOATS, jnp.float8_e8m0fnu]
        return {
            key: self.tensor(name, shape, [jnp.float8_e4m3fn]),
            key + SCALES: self.tensor(f"{name}_scale_inv", blocks, dtypes),
        }

    def check_all_are_used(self) -> None:
        """Ignoring one, such as an adapter's or a further expert's, would change the model."""
        if self._unused:
            raise CheckpointError(
                f"{self._prefix}{min(self._unused)} has no place in the block that config.json "
                f"describes ({len(self._unused)} such tensors in all)"
            )


def _of_any_expert(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _find_prefix(checkpoint: Checkpoint, layer: int) -> str:
    blocks = {match[0]: int(match[1]) for match in map(_BLOCK.match, checkpoint.files) if match}
    ours = sorted(prefix for prefix, number in blocks.items() if number == layer)
    if len(ours) > 1:
        raise CheckpointError(f"{checkpoint.source} has layer {layer} twice: {ours}")
    dense = {blocks[prefix] for prefix in blocks if f"{prefix}up_proj.weight" in checkpoint.files}
    if not ours or layer in dense:
        raise CheckpointError(
            f"layer {layer} {'is dense' if ours else 'has no tensors'} in {checkpoint.source}; its "
            f"mixture-of-experts layers are {sorted(set(blocks.values()) - dense)}"
        )
    return ours[0]


def _read_mlp(block: _Block, prefix: str, hidden: int, width: int) -> Readers:
    is_mixtral = any(f"experts.0.{stems[1]}.weight" in block.names for stems in _STEMS.values())
    found: Readers = {}
    for key, stems in _STEMS.items():
        shape = (hidden, width) if key == "down" else (width, hidden)
        found |= block.matrix(key, f"{prefix}{stems[is_mixtral]}.weight", shape)
    return found


def _read_listed(block: _Block, num_experts: int, hidden: int, width: int) -> Readers:
    """Each expert has tensors of its own."""
    experts = [_read_mlp(block, f"experts.{i}.", hidden, width) for i in range(num_experts)]
    return {key: functools.partial(lambda key, i: experts[i][key](), key) for key in experts[0]}


def _read_stacked(block: _Block, num_experts: int, hidden: int, width: int) -> Readers:
    """One tensor has all experts' gates and then their ups, as transformers holds them."""
    is_granite = not block.names.isdisjoint(["input_linear.weight", "output_linear.weight"])
    first = "input_linear.weight" if is_granite else "experts.gate_up_proj"
    second = "output_linear.weight" if is_granite else "experts.down_proj"
    found = block.matrix("down", second, (num_experts, hidden, width))
    for suffix, both in block.matrix("", first, (num_experts, 2 * width, hidden)).items():
        if suffix and width % FP8_GROUP != 0:
            raise CheckpointError(
                f"{first} has FP8 blocks that span gate and up, since their width, {width}, is no "
                f"multiple of {FP8_GROUP}; save the model with a tensor for each"
            )
        half = width // FP8_GROUP if suffix else width
        found["gate" + suffix] = _take(both, slice(half))
        found["up" + suffix] = _take(both, slice(half, None))
    return found


def _read_interleaved(block: _Block, num_experts: int, hidden: int, width: int) -> Readers:
    """gpt-oss: the outputs of gate and up alternate, and each matrix has a bias."""
    found = {}
    for key, stem, outputs, inputs, rows in (
        ("gate", "experts.gate_up_proj", 2 * width, hidden, slice(0, None, 2)),
        ("up", "experts.gate_up_proj", 2 * width, hidden, slice(1, None, 2)),
        ("down", "experts.down_proj", hidden, width, slice(None)),
    ):
        found[f"{key}_bias"] = _take(block.tensor(f"{stem}_bias", (num_experts, outputs)), rows)
        if block.names.isdisjoint([f"{stem}_blocks", f"{stem}_scales"]):
            stored = block.tensor(stem, (num_experts, inputs, outputs))
            found[key] = _take(functools.partial(lambda read, i: read(i).T, stored), rows)
            continue
        groups = num_experts, outputs, inputs // _MXFP4_GROUP
        values = block.tensor(f"{stem}_blocks", (*groups, _MXFP4_GROUP // 2), [np.uint8])
        scales = block.tensor(f"{stem}_scales", groups, [np.uint8])
        found[key] = functools.partial(_decode_mxfp4, _take(values, rows), _take(scales, rows))
    return found


def _take(read: Reader, rows: slice) -> Reader:
    return lambda expert: read(expert)[rows]


def _decode_mxfp4(values: Reader, scales: Reader, expert: int) -> np.ndarray:
    powers = scales(expert).view(jnp.float8_e8m0fnu).astype(np.float32)
    return (_BYTES[values(expert)] * powers[:, :, None, None]).reshape(len(powers), -1)
