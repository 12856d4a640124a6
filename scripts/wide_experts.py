"""What the models of compare_wide.py need if they have experts: routers with a margin, and MXFP4."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

ROUTER_GAIN = 6
# Between the logits of the last expert chosen and the first one left. bf16 moves a logit by about 0.03.
MIN_GAP = 0.25
MXFP4_BLOCK = 32
FP4_SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class Ranking:
    """Keeps routers away from ties, where bf16 and float32 would choose different experts.

    One channel of the stream is set aside for each expert. A token's embedding is high in a few of them, and no layer
    writes there. Each router deals the channels out to its experts in its own order. One expert gets every token and
    one gets none; the rest share them evenly.
    """

    def __init__(self, config: Any) -> None:
        self.chosen = config.num_experts_per_tok
        # These rows of the output matrices go untested, so they must not follow any kernel's tiles.
        self.channels = torch.randperm(config.hidden_size)[: config.num_experts]
        self.is_gpt_oss = config.model_type == "gpt_oss"

    def impose(self, name: str, values: Tensor) -> Tensor:
        experts = len(self.channels)
        if name.endswith("embed_tokens.weight"):
            lots = torch.rand(len(values), experts)
            lots[:, 0], lots[:, -1] = 2, -1
            picks, heights = lots.topk(self.chosen).indices, torch.rand_like(lots)
            values[:, self.channels] = (-0.2 * heights).scatter(1, picks, 1 + 0.5 * heights.gather(1, picks))
        elif name.endswith(("mlp.gate.weight", "mlp.router.weight")):
            # The rest of the stream moves the logits too, by much less than the gap.
            values *= 0.02 * ROUTER_GAIN
            values[:, self.channels] = ROUTER_GAIN * torch.eye(experts)[torch.randperm(experts)]
        elif name.endswith("post_attention_layernorm.weight"):
            # Qwen's norms add 1 to their weights.
            values[self.channels] = 1 if self.is_gpt_oss else 0
        elif name.endswith(("o_proj.bias", "down_proj_bias")) or (self.is_gpt_oss and name.endswith("down_proj")):
            values[..., self.channels] = 0
        elif name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
            values[..., self.channels, :] = 0
        return values


@dataclass
class RouterWatch:
    """A forward hook for transformers' routers, which notes each call's least gap and how many experts it uses."""

    gaps: list[float] = field(default_factory=list)
    used: list[int] = field(default_factory=list)

    def __call__(self, _: torch.nn.Module, __: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
        logits, _weights, experts = output
        top = logits.topk(experts.shape[-1] + 1).values
        self.gaps.append(float((top[:, -2] - top[:, -1]).min()))
        self.used.append(len(experts.unique()))

    def report(self) -> bool:
        """Prints a line, and says whether the routers had their margin."""
        if not self.gaps:
            return True
        passed = min(self.gaps) >= MIN_GAP
        print(
            f"routers: least gap {min(self.gaps):.2f}, {min(self.used)} to {max(self.used)} experts used in a case"
            f"{'' if passed else f'  FAILED: the gap must reach {MIN_GAP}'}"
        )
        return passed


def to_mxfp4(name: str, stack: Tensor) -> dict[str, Tensor]:
    """Rounds gpt-oss's [E, in, out] in place, and returns it as published: blocks and scales of [E, out, in]."""
    sizes = torch.tensor(FP4_SIZES)
    packed, scales = [], []
    for matrix in stack:
        blocks = matrix.T.float().contiguous().unflatten(-1, (-1, MXFP4_BLOCK))
        # Neighbours differ, so that reading the wrong scale shows.
        exponents = (blocks.std() / 3).log2().round() + torch.randint(-1, 2, (*blocks.shape[:-1], 1))
        indices = torch.bucketize(blocks.abs() / exponents.exp2(), (sizes[:-1] + sizes[1:]) / 2)
        matrix.copy_((sizes[indices] * blocks.sign() * exponents.exp2()).flatten(-2).T)
        codes = (indices + 8 * (blocks < 0)).to(torch.uint8)
        packed.append(codes[..., ::2] | codes[..., 1::2] << 4)
        scales.append((exponents[..., 0] + 127).to(torch.uint8))
    return {f"{name}_blocks": torch.stack(packed), f"{name}_scales": torch.stack(scales)}
