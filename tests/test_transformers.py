"""`MoE.from_pretrained` against transformers' own blocks, on tiny random models that it saves."""

import dataclasses
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ep
from benchmarks import decoder
from tests.toolchain import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors_torch = pytest.importorskip("safetensors.torch")

# Close comparisons need float32, for which a GPU has no fast grouped matmul.
pytestmark = pytest.mark.filterwarnings("ignore::jax_ep.FallbackWarning")

LAYER = 1
COMMON = {
    "vocab_size": 16,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 32,
    "num_experts_per_tok": 3,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
# Some have fewer experts than there are ranks, and some a number that the ranks do not divide.
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 11, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    "deepseek_v3": {
        "n_routed_experts": 16,
        "moe_intermediate_size": 16,
        "n_shared_experts": 2,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
    },
    "gpt_oss": {"num_local_experts": 6},
    "granitemoe": {"num_local_experts": 8},
}


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("ep",))):
        yield


def make_model(family, **settings):
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in block_of(model).state_dict().items():
        # gpt-oss's are large enough to reach the limits of its activation.
        spread = 4 if family == "gpt_oss" and "gate_up" in name else 1
        tensor.normal_(std=spread * config.hidden_size**-0.5)
    return model.eval()


def block_of(model):
    layer = model.model.layers[LAYER]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def as_ours(gradients):
    """transformers' gradients, by our names and in our layout."""
    router = "gate" if "gate.weight" in gradients else "router"
    ours = {"router.kernel": gradients.pop(f"{router}.weight").T}
    both, down = gradients.pop("experts.gate_up_proj"), gradients.pop("experts.down_proj")
    if "router.bias" in gradients:
        biases = gradients.pop("experts.gate_up_proj_bias")
        ours["router.bias"] = gradients.pop("router.bias")
        ours["experts.down_bias"] = gradients.pop("experts.down_proj_bias")
        ours["experts.gate_bias"], ours["experts.up_bias"] = biases[:, ::2], biases[:, 1::2]
        matrices = both[..., ::2], both[..., 1::2], down
    else:
        matrices = *np.split(both.mT, 2, axis=2), down.mT
    for key, matrix in zip(["gate", "up", "down"], matrices, strict=True):
        ours[f"experts.{key}"] = matrix
        if (shared := gradients.pop(f"shared_experts.{key}_proj.weight", None)) is not None:
            ours[f"shared.{key}"] = shared.T
    assert not gradients
    return ours


def assert_close(actual, wanted, name):
    assert np.abs(wanted).max() > 0, name
    np.testing.assert_allclose(actual, wanted, 0, 1e-5 * np.abs(wanted).max(), err_msg=name)


def compare(module, model, frozen=()):
    """Outputs and gradients. `frozen` begins the names of the parameters that get none."""
    x, cotangent = np.random.default_rng(0).standard_normal((2, 2, 13, module.hidden), np.float32)
    theirs, block = torch.tensor(x, requires_grad=True), block_of(model)
    wanted = block(theirs)
    wanted = wanted[0] if isinstance(wanted, tuple) else wanted
    wanted.backward(torch.tensor(cotangent))
    gradients = as_ours({name: w.grad.numpy() for name, w in block.named_parameters()})

    def total(module, x):
        y = module(x)
        return jnp.sum(y * cotangent), y

    (of_params, of_x), y = nnx.jit(nnx.grad(total, argnums=(0, 1), has_aux=True))(module, x)
    assert_close(y, wanted.detach().numpy(), "y")
    assert_close(of_x, theirs.grad.numpy(), "x")
    ours = {".".join(path): np.asarray(w[...]) for path, w in nnx.to_flat_state(of_params)}
    assert set(ours) == {name for name in gradients if not name.startswith(frozen)}
    for name, gradient in ours.items():
        real, idle = np.split(gradient, [len(gradients[name])])
        assert_close(real, gradients[name], name)
        np.testing.assert_array_equal(idle, 0)


def load(folder, **options):
    return jax_ep.nnx.MoE.from_pretrained(folder, LAYER, axis_name="ep", **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients(family, tmp_path):
    model = make_model(family)
    model.save_pretrained(tmp_path)
    module = load(tmp_path, dtype=jnp.float32)
    compare(module, model)

    others = {
        "shards": lambda folder: model.save_pretrained(folder, max_shard_size="20KB"),
        "stacked": lambda folder: model.save_pretrained(folder, save_original_format=False),
        "headless": model.model.save_pretrained,
    }
    for name, save in others.items():
        save(tmp_path / name)
        other = load(tmp_path / name, dtype=jnp.float32)
        jax.tree.map(np.testing.assert_array_equal, nnx.state(other), nnx.state(module))
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "hidden_act": "gelu_pytorch_tanh"}),
        ("deepseek_v3", {"norm_topk_prob": False, "routed_scaling_factor": 1.0, "topk_group": 1}),
    ],
)
def test_other_settings(family, settings, tmp_path):
    model = make_model(family, **settings)
    model.save_pretrained(tmp_path)
    compare(load(tmp_path, dtype=jnp.float32), model)


def test_the_balancing_loss_is_theirs_over_top_k(tmp_path):
    model = make_model("mixtral")
    model.save_pretrained(tmp_path)
    x = np.random.default_rng(1).standard_normal((3, 7, 64), np.float32)
    mask = np.arange(7) < [[7], [2], [5]]
    logits = block_of(model).gate(torch.tensor(x))[0]
    theirs = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func
    wanted = theirs((logits,), 4, 3, torch.tensor(mask)).item()
    _, aux = nnx.jit(lambda module: module(x, mask=mask, return_aux=True))(load(tmp_path))
    np.testing.assert_allclose(3 * aux.balance_loss, wanted, rtol=1e-5)


def rewrite(folder, change, quantization):
    """Quantises a saved model, which transformers can do only on a GPU, and has it read that."""
    tensors = {}
    for name, tensor in safetensors_torch.load_file(folder / "model.safetensors").items():
        tensors |= change(name, tensor) if "experts." in name else {name: tensor}
    safetensors_torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    ).float()


def test_deepseeks_fp8_blocks_stay_fp8(tmp_path):
    def to_fp8(name, tensor):
        scales = (1 + torch.rand(len(tensor) // 128, tensor.shape[1] // 128)) / 64
        return {name: (64 * tensor).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    sizes = {"hidden_size": 384, "moe_intermediate_size": 256, "n_routed_experts": 8}
    make_model("deepseek_v3", **sizes).save_pretrained(tmp_path)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    model = rewrite(tmp_path, to_fp8, settings | {"dequantize": True})
    module = load(tmp_path, dtype=jnp.float32)
    for group in module.experts, module.shared:
        assert {group[key].dtype.name for key in ("gate", "up", "down")} == {"float8_e4m3fn"}
    compare(module, model, frozen=("experts", "shared"))
    model.zero_grad()
    module.dequantize()
    compare(module, model)


def test_gpt_oss_mxfp4_is_dequantised(tmp_path):
    def to_mxfp4(name, tensor):
        if name.endswith("bias"):
            return {name: tensor}
        groups = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        return {
            f"{name}_blocks": torch.randint(0, 256, (*groups, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(121, 126, groups, dtype=torch.uint8),
        }

    make_model("gpt_oss", intermediate_size=96).save_pretrained(tmp_path)
    model = rewrite(tmp_path, to_mxfp4, {"quant_method": "mxfp4", "dequantize": True})
    compare(load(tmp_path, dtype=jnp.float32), model)


TINY = decoder.Sizes(2, 64, 4, 2, 16, 32, 8, 2)


def test_the_end_to_end_benchmark_times_the_same_model(tmp_path):
    torch.manual_seed(0)
    model = decoder.make_theirs(TINY, torch.float32, "eager")
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.3)
    model.save_pretrained(tmp_path)
    x = y = np.random.default_rng(0).standard_normal((2, 9, 64), np.float32)
    with jax.set_mesh(jax.make_mesh((1,), ("ep",), (jax.sharding.AxisType.Auto,))):
        for i, theirs in enumerate(model.layers):
            ours = decoder.Layer(TINY, jnp.float32, nnx.Rngs(0))
            for name, tensor in theirs.state_dict().items():
                if not name.startswith("mlp."):
                    part = getattr(ours, name.split(".")[-2])
                    (part.kernel if tensor.ndim == 2 else part.scale)[...] = tensor.numpy().T
            loaded = jax_ep.nnx.MoE.from_pretrained(tmp_path, i, axis_name="ep", dtype=jnp.float32)
            nnx.update(ours.mlp, nnx.state(loaded))
            y = nnx.jit(decoder.Layer.__call__)(ours, y)
    wanted = model(inputs_embeds=torch.tensor(x)).last_hidden_state
    assert_close(y, wanted.detach().numpy(), "y")


def test_the_end_to_end_benchmark_runs():
    sizes = dataclasses.asdict(TINY) | {"num_hidden_layers": 1, "batch": 1, "sequence": 64}
    options = [f"--{name.replace('_', '-')}={size}" for name, size in sizes.items()]
    command = [
        sys.executable,
        "-m",
        "benchmarks.end_to_end",
        *options,
        "--only",
        "fp8",
        "grouped_mm",
    ]
    lines = subprocess.check_output(command, text=True, cwd=ROOT).splitlines()
    assert [line.split(":")[0] for line in lines] == ["jax_ep, fp8", "transformers, grouped_mm"]
