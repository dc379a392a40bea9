"""What each family of models writes in `config.json`, as the arguments of `MoE`."""

from collections.abc import Callable
from typing import Any

from jax_ep.nnx.checkpoint import Checkpoint, CheckpointError

Arguments = dict[str, Any]

_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_pytorch_tanh": "geglu",
    "gelu_new": "geglu",
}
# DeepSeek-V3 Technical Report (arXiv:2412.19437), section 4.2.
_DEEPSEEK_BIAS_SPEED = 0.001


class _Settings:
    """Reads `config.json`. Its defaults are those of transformers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config, self._where = checkpoint.config, f"config.json in {checkpoint.source}"

    def count(self, *names: str, default: int | None = None) -> int:
        """Under the first of `names` that it has."""
        name = next((name for name in names if name in self._config), names[0])
        return self.get(name, default, int)

    def get(self, name: str, default: Any, *kinds: type) -> Any:
        if name not in self._config and default is None:
            raise CheckpointError(f"{self._where} lacks {name}")
        if type(value := self._config.get(name, default)) not in kinds:
            wanted = kinds[0].__name__
            raise CheckpointError(f"{self._where} has {name}={value!r}, which is no {wanted}")
        return value

    def one_of(self, name: str, allowed: list[Any], default: Any = None) -> Any:
        *parents, last = name.split(".")
        settings = self._config
        for parent in parents:
            settings = settings.get(parent) or {}
        if (value := settings.get(last, default)) not in allowed:
            known = ", ".join(repr(x) for x in allowed if x is not None)
            raise CheckpointError(f"{self._where} has {name}={value!r}, but MoE reads only {known}")
        return value

    def activation(self) -> str:
        return _ACTIVATIONS[self.one_of("hidden_act", list(_ACTIVATIONS), "silu")]


def _mixtral(settings: _Settings) -> Arguments:
    return {"width": settings.count("intermediate_size"), "activation": settings.activation()}


def _qwen3(settings: _Settings) -> Arguments:
    return {
        "width": settings.count("moe_intermediate_size"),
        "activation": settings.activation(),
        "normalize": settings.get("norm_topk_prob", False, bool),
    }


def _deepseek(settings: _Settings) -> Arguments:
    settings.one_of("topk_method", ["noaux_tc"], "noaux_tc")
    width = settings.count("moe_intermediate_size")
    return {
        "width": width,
        "shared_width": width * settings.count("n_shared_experts", default=1),
        "activation": settings.activation(),
        "score": settings.one_of("scoring_func", ["sigmoid"], "sigmoid"),
        "num_groups": settings.count("n_group", default=8),
        "top_groups": settings.count("topk_group", default=4),
        "normalize": settings.get("norm_topk_prob", True, bool),
        "scale": settings.get("routed_scaling_factor", 2.5, float, int),
        "bias_speed": _DEEPSEEK_BIAS_SPEED,
        "balance_sequences": True,
    }


def _gpt_oss(settings: _Settings) -> Arguments:
    settings.one_of("swiglu_limit", [7.0], 7.0)
    settings.one_of("swiglu_alpha", [1.702], 1.702)
    width = settings.count("intermediate_size")
    return {"width": width, "activation": "swiglu_oai", "use_bias": True}


_FAMILIES: dict[str, Callable[[_Settings], Arguments]] = {
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3,
    "deepseek_v3": _deepseek,
    "gpt_oss": _gpt_oss,
    "granitemoe": _mixtral,
}


def read_arguments(checkpoint: Checkpoint) -> Arguments:
    settings = _Settings(checkpoint)
    family = _FAMILIES[settings.one_of("model_type", list(_FAMILIES))]
    settings.one_of("quantization_config.quant_method", [None, "fp8", "mxfp4"])
    settings.one_of("quantization_config.weight_block_size", [[128, 128]], [128, 128])
    return {
        "hidden": settings.count("hidden_size"),
        "num_experts": settings.count("n_routed_experts", "num_experts", "num_local_experts"),
        "top_k": settings.count("num_experts_per_tok"),
    } | family(settings)
