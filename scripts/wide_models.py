"""The seeded models of compare_wide.py: a few layers at the widths of published models."""

import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from wide_experts import Ranking, to_mxfp4

TOKENIZER = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "tiny" / "llama3" / "tokenizer.json"
FP8_TOP = 448
FP8_BLOCK = 128
# What all channels of Qwen's embeddings have in common, which stands in for the bias that beta lacks.
EMBEDDING_MEAN = 0.25

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
GEMMA = {
    "model_type": "gemma4_unified_text",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "sliding_window": 1024,
    "vocab_size": 262144,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1000000.0, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
    },
}
QWEN = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "full_attention_interval": 4,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    # Cut from 248,320, at which the embeddings and the head would outweigh the layers.
    "vocab_size": 32768,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
QWEN_MOE = {key: value for key, value in QWEN.items() if key != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    # Cut from 201,088.
    "vocab_size": 32768,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
NARROW = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "num_experts": 32,
    "moe_intermediate_size": 128,
}

# Lines, tokens in each, and whether to run the decode path too.
BATCHES = [(1, 300, True), (8, 70, True), (64, 35, True), (256, 19, True)]


def is_quantized(name: str) -> bool:
    """Whether --quant applies to the module or weight of this name."""
    return name.removesuffix(".weight").endswith(("_proj", "in_proj_qkv", "in_proj_z"))


def round_blocks(weights: torch.Tensor) -> torch.Tensor:
    """What --quant fp8-block makes of a matrix, or of a stack of them."""
    blocks = weights.float().flatten(0, -2).unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / FP8_TOP).bfloat16().float()
    codes = (blocks / scales).clamp(-FP8_TOP, FP8_TOP).to(torch.float8_e4m3fn)
    return (codes.float() * scales).reshape(weights.shape)


def near_block_grid(shape: torch.Size, deviation: float) -> torch.Tensor:
    """Blocks of unlike sizes, rounded once. Storing them in bf16 moves no weight near a tie between two codes."""
    rows, columns = (size // FP8_BLOCK for size in shape)
    sizes = deviation * torch.exp2(torch.rand(rows, 1, columns, 1) - 0.5)
    return round_blocks((sizes * torch.randn(rows, FP8_BLOCK, columns, FP8_BLOCK)).reshape(shape))


def on_grid(shape: torch.Size, deviation: float, quant: str, group: int) -> torch.Tensor:
    """Codes times powers of two. Each scale's codes reach both ends of their range, so rounding finds them again."""
    rows, columns = shape
    if quant == "int4":
        codes = (3 * torch.randn(rows, columns // group, group) + 7.5).round().clamp(0, 15)
        codes[..., 0], codes[..., 1] = 0, 15
        codes -= torch.randint(7, 9, (rows, columns // group, 1))
    else:
        top = 127 if quant == "int8" else FP8_TOP
        codes = (top / 4 * torch.randn(rows, 1, columns)).clamp(-top, top)
        codes = codes.round() if quant == "int8" else codes.to(torch.float8_e4m3fn).float()
        codes[..., 0], codes[..., 1] = -top, top
    exponents = (torch.log2(deviation / codes.std()) + torch.rand(*codes.shape[:2], 1) - 0.5).round()
    return (codes * torch.exp2(exponents)).reshape(shape)


def seeded(name: str, shape: torch.Size, quant: str, group: int) -> torch.Tensor:
    """Attention is sharp, and logits spread over a few nats."""
    if "norm" in name:
        return 1 + 0.25 * torch.randn(shape)
    gains = {"embed_tokens": 2.5, "lm_head": 2.5, "q_proj": 1.4, "k_proj": 1.4}
    deviation = float(gains.get(name.split(".")[-2], 1) / shape[1] ** 0.5)
    if quant == "none" or not is_quantized(name):
        return deviation * torch.randn(shape)
    return near_block_grid(shape, deviation) if quant == "fp8-block" else on_grid(shape, deviation, quant, group)


def seeded_gemma(name: str, shape: torch.Size, quant: str, group: int) -> torch.Tensor:
    if name.endswith("layer_scalar"):
        return torch.full(shape, 0.6)
    values = seeded(name, shape, quant, group)
    if name.endswith("k_norm.weight"):
        # Nothing else scales the scores.
        return values * 2 / shape[0] ** 0.5
    if name.endswith("embed_tokens.weight"):
        return values / 2.5
    if name == "model.norm.weight":
        # Without the signs a tied head would always pick the token that it was given.
        return 2.5 * values * torch.randn(shape).sign()
    return values


def seeded_qwen(name: str, shape: torch.Size, quant: str, group: int) -> torch.Tensor:
    """From the first value head to the last, memory grows from about ten tokens to thousands."""
    if name.endswith("A_log"):
        return torch.logspace(-1, -5, shape[0]).log()
    if name.endswith("dt_bias"):
        return 0.5 * torch.randn(shape)
    if name.endswith("conv1d.weight"):
        return 0.5 * torch.randn(shape)
    if name.endswith("embed_tokens.weight"):
        return EMBEDDING_MEAN + torch.randn(shape)
    values = seeded(name, shape, quant, group)
    if name.endswith("in_proj_b.weight"):
        # However slow its decay, a head overwrites its state in about 128 / beta tokens.
        return values - torch.linspace(0, 7, shape[0])[:, None] / (EMBEDDING_MEAN * shape[1])
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return 1.4 * values - 1
    if "norm" in name and not name.endswith("linear_attn.norm.weight"):
        return values - 1
    return values


def seeded_qwen_moe(name: str, shape: torch.Size, quant: str, group: int) -> torch.Tensor:
    if ".experts." not in name:
        return seeded_qwen(name, shape, quant, group)
    stack = seeded(name, torch.Size([shape[0] * shape[1], shape[2]]), quant, group).reshape(shape)
    # The mean of eight experts would be faint beside the shared one. A power of two keeps the weights on their grid.
    return 4 * stack if name.endswith("down_proj") else stack


def seeded_gpt_oss(name: str, shape: torch.Size, quant: str, group: int) -> torch.Tensor:
    """The clamp cuts about one value in twelve, and a sink weighs as much as several keys or several hundred."""
    if name.endswith("sinks"):
        return 4 + 1.5 * torch.randn(shape)
    if name.endswith("router.bias"):
        return torch.rand(shape) - 0.5
    if name.endswith("bias"):
        return 0.4 * torch.randn(shape)
    if name.endswith("embed_tokens.weight"):
        return torch.randn(shape)
    if ".experts." in name:
        return (0.25 if name.endswith("down_proj") else 4) / shape[1] ** 0.5 * torch.randn(shape)
    values = seeded(name, shape, quant, group)
    # YaRN nearly doubles the scores.
    return values / 2 if name.endswith("k_proj.weight") else values


@dataclass
class Shape:
    """The text model's settings, its weights, the cases to score, and the wrapper that it is published in."""

    config: dict[str, Any]
    draw: Callable[[str, torch.Size, str, int], torch.Tensor]
    cases: list[tuple[int, int, bool]]
    wrapper: dict[str, Any] | None = None

    def narrowed(self) -> "Shape":
        return replace(self, config={key: NARROW.get(key, value) for key, value in self.config.items()})


SHAPES = {
    "llama-3.1-8b": Shape(LLAMA, seeded, [*BATCHES, (1, 2048, False)]),
    "gemma-4-12b": Shape(
        GEMMA,
        seeded_gemma,
        [*BATCHES, (1, 2048, False), (2, 1300, True)],
        {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "model_type": "gemma4_unified"},
    ),
    "qwen3.8-27b": Shape(
        QWEN,
        seeded_qwen,
        [*BATCHES, (1, 4096, True)],
        {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "tie_word_embeddings": False},
    ),
    "qwen3.6-35b-a3b": Shape(
        QWEN_MOE,
        seeded_qwen_moe,
        [*BATCHES, (1, 2048, False)],
        {
            "architectures": ["Qwen3_5MoeForConditionalGeneration"],
            "model_type": "qwen3_5_moe",
            "tie_word_embeddings": False,
        },
    ),
    "gpt-oss-20b": Shape(GPT_OSS, seeded_gpt_oss, [*BATCHES, (1, 2048, False)]),
}


def build(folder: Path, shape: Shape, quant: str, group: int) -> torch.nn.Module:
    """Writes the checkpoint, and returns the float32 model that it is under `quant`."""
    # Where these are installed transformers prefers their kernels, which do not compute in float32.
    sys.modules.update(dict.fromkeys(["fla", "causal_conv1d"]))  # type: ignore[arg-type]
    published = {**shape.wrapper, "text_config": shape.config} if shape.wrapper else shape.config
    (folder / "config.json").write_text(json.dumps(published))
    shutil.copyfile(TOKENIZER, folder / "tokenizer.json")
    config = AutoConfig.from_pretrained(folder).get_text_config()
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").float().eval()
    torch.manual_seed(0)
    ranking = Ranking(config) if "num_experts_per_tok" in shape.config else None
    tensors = {}
    for name, parameter in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        in_mxfp4 = config.model_type == "gpt_oss" and ".experts." in name and not name.endswith("bias")
        in_blocks = quant == "fp8-block" and is_quantized(name) and not in_mxfp4
        values = shape.draw(name, parameter.shape, quant, group)
        if ranking:
            values = ranking.impose(name, values)
            # A block may have lost its largest weight, and so its scale.
            values = round_blocks(values) if in_blocks else values
        values = values.bfloat16()
        stored = to_mxfp4(name, values) if in_mxfp4 else {name: values}
        parameter.copy_(round_blocks(values) if in_blocks else values)
        for key, tensor in stored.items():
            tensors[key.replace("model.", "model.language_model.", 1) if shape.wrapper else key] = tensor.cpu()
    save_file(tensors, folder / "model.safetensors")
    return model
