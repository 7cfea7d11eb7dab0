"""Trains the byte-level DeepSeek-V3 model that tiny_deepseek runs by default.

    apt-get install bible-kjv
    pip install torch transformers
    python train.py --state byte_model.pt

The text is the King James Bible (1611; its copyright has expired), printed by the `bible` program
of Chip Chapin and Matthew Vernon. The Book of Esther is kept out of training and written to
unseen.txt. An interrupted run continues from the state file.
"""

import argparse
import math
import subprocess
from pathlib import Path
from typing import Any

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

CONTEXT = 256
BATCH = 12
WARMUP_STEPS = 20
DECAY_SHARE = 0.5  # The learning rate falls to zero over this last share of the steps.
SAVE_EVERY = 50
BALANCE_STEP = 0.003
UNSEEN_BOOK = b"Est"


def make_model() -> DeepseekV3ForCausalLM:
    """Latent and rope widths are multiples of 32, so that every cache format can hold them."""
    config = DeepseekV3Config(
        vocab_size=256,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=64,
        kv_lora_rank=64,
        qk_nope_head_dim=32,
        qk_rope_head_dim=32,
        v_head_dim=64,
        intermediate_size=256,
        first_k_dense_replace=3,
        moe_intermediate_size=96,
        n_routed_experts=4,
        n_shared_experts=1,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=1.0,
        max_position_embeddings=CONTEXT,
        initializer_range=0.04,
        bos_token_id=None,
        eos_token_id=None,
    )
    untyped_constructor: Any = DeepseekV3ForCausalLM
    model: DeepseekV3ForCausalLM = untyped_constructor(config)
    model.set_experts_implementation("eager")
    return model


def read_text() -> tuple[bytes, bytes]:
    """The training text and the unseen text: one verse a line, without its reference."""
    listing = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], check=True, capture_output=True)
    training, unseen = bytearray(), bytearray()
    for line in listing.stdout.splitlines(keepends=True):
        reference, verse = line.split(b" ", 1)
        (unseen if reference.startswith(UNSEEN_BOOK) else training).extend(verse)
    return bytes(training), bytes(unseen)


def make_optimizers(model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices, which learns much more than Adam in so few steps."""
    matrices, others = [], []
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and "proj" in name:
            matrices.append(parameter)
        else:
            others.append(parameter)
    return [Orthogonalised(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.005, weight_decay=0)]


class Orthogonalised(torch.optim.SGD):
    """Muon in f32: PyTorch's own works in bf16, which most CPUs only emulate."""

    MOMENTUM = 0.9
    NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)

    def orthogonalise(self) -> None:
        """Replaces each gradient by the nearest orthogonal matrix to its running average."""
        linear, cubic, quintic = self.NEWTON_SCHULZ
        for parameter in self.param_groups[0]["params"]:
            average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
            average.mul_(self.MOMENTUM).add_(parameter.grad)
            update = parameter.grad + self.MOMENTUM * average
            tall = update.shape[0] > update.shape[1]
            update = (update.T if tall else update) / (update.norm() + 1e-7)
            for _ in range(5):
                gram = update @ update.T
                update = linear * update + (cubic * gram + quintic * gram @ gram) @ update
            parameter.grad.copy_(update.T if tall else update)


def balance_experts(router: torch.nn.Module, _inputs: object, outputs: list[torch.Tensor]) -> None:
    """DeepSeek-V3's balancing without a loss: the selection bias favours idle experts."""
    if router.training:
        bias = router.get_buffer("e_score_correction_bias")
        load = torch.bincount(outputs[2].flatten(), minlength=len(bias)).float()
        bias += BALANCE_STEP * torch.sign(load.mean() - load)


def train(model: DeepseekV3ForCausalLM, text: bytes, steps: int, state_path: Path) -> None:
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    optimizers = make_optimizers(model)
    peak_rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    first_step = 0
    if state_path.exists():
        first_step, weights, optimizer_states = torch.load(state_path)
        model.load_state_dict(weights)
        for optimizer, state in zip(optimizers, optimizer_states, strict=True):
            optimizer.load_state_dict(state)
    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(balance_experts)

    model.train()
    for step in range(first_step, steps):
        generator = torch.Generator().manual_seed(step)
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH, 1), generator=generator)
        batch = tokens[starts + torch.arange(CONTEXT)]
        loss = model(batch, labels=batch, use_cache=False).loss
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        share = min((step + 1) / WARMUP_STEPS, 1.0, (1 - step / steps) / DECAY_SHARE)
        for optimizer, peak_rate in zip(optimizers, peak_rates, strict=True):
            if isinstance(optimizer, Orthogonalised):
                optimizer.orthogonalise()
            optimizer.param_groups[0]["lr"] = peak_rate * share
            optimizer.step()
        if (step + 1) % SAVE_EVERY == 0:
            states = [optimizer.state_dict() for optimizer in optimizers]
            torch.save((step + 1, model.state_dict(), states), state_path)
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def perplexity(model: DeepseekV3ForCausalLM, text: bytes) -> float:
    """As `tiny_deepseek --perplexity` measures it: each window of CONTEXT bytes is independent."""
    total_loss, predictions = 0.0, 0
    for start in range(0, len(text) - 1, CONTEXT):
        window = torch.tensor([list(text[start : start + CONTEXT])])
        count = window.shape[1] - 1
        total_loss += model(window, labels=window).loss.item() * count
        predictions += count
    return math.exp(total_loss / predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--state", type=Path, required=True, help="file to continue from")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    training_text, unseen_text = read_text()
    model = make_model()
    train(model, training_text, arguments.steps, arguments.state)

    model.bfloat16().save_pretrained(arguments.output)
    (arguments.output / "generation_config.json").unlink(missing_ok=True)
    (arguments.output / "unseen.txt").write_bytes(unseen_text)
    stored = DeepseekV3ForCausalLM.from_pretrained(arguments.output, dtype=torch.float32)
    print(f"perplexity of unseen.txt: {perplexity(stored, unseen_text):.5f}")


if __name__ == "__main__":
    main()
