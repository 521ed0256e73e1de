"""Generated tokens a second, beside transformers' `generate`, in float32. It needs the extra torch.

python experiments/throughput/generation.py

Run it on a quiet machine. It exits with 1 if the greedy outputs differ.
"""

import sys

import jax
import numpy as np
import torch
import transformers
import tyro
from compare import time_in_turns
from torch_baseline import DEVICE

import envs_jax
from bilevel_jax.execution.compute import select_compute_config
from bilevel_jax.models.chat import ChatTokenizer
from bilevel_jax.models.generation import generate_tokens
from bilevel_jax.models.loading import load_model
from bilevel_jax.models.tokenizer import pad_rows
from bilevel_jax.reasoners.llm import ANSWER_INSTRUCTION


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", token_count: int = 32) -> None:
    """Answers Frozen Lake's 4 questions in 8 cells, as one batch. No token stops either side."""
    ours = load_model(model, None, lambda backbone: select_compute_config(backbone, "float32"))
    assert isinstance(ours.tokenizer, ChatTokenizer)
    env = envs_jax.make("frozen-lake")
    requests = (
        f"{s}\n{q}\n{ANSWER_INSTRUCTION}" for s in env.situations[:8] for q in env.questions
    )
    system = {"role": "system", "content": env.task}
    rows = [ours.tokenizer.encode_chat([system, {"role": "user", "content": r}]) for r in requests]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    reference, outputs = reference.to(DEVICE).eval(), {}
    left_padded = torch.tensor(pad_rows([row[::-1] for row in rows])[:, ::-1].copy(), device=DEVICE)

    def generate_ours() -> None:
        arguments = ours.base_params, pad_rows(rows), np.zeros(0, np.int32), token_count
        with jax.default_matmul_precision("highest"):
            outputs["ours"] = np.asarray(generate_tokens(ours.backbone, *arguments))

    def generate_reference() -> None:
        options = {"max_new_tokens": token_count, "do_sample": False, "eos_token_id": None}
        tokens = reference.generate(left_padded.clip(0), attention_mask=left_padded >= 0, **options)
        outputs["transformers"] = tokens[:, -token_count:].cpu().numpy()

    seconds = time_in_turns({"ours": generate_ours, "transformers": generate_reference}, 1)
    for name, duration in seconds.items():
        print(f"{name}: {len(rows) * token_count / duration:,.0f} tokens a second")
    is_equal = np.array_equal(outputs["ours"], outputs["transformers"])
    print(f"{seconds['transformers'] / seconds['ours']:.1f}x after {left_padded.shape[1]} tokens")
    sys.exit(None if is_equal else "The outputs differ.")


if __name__ == "__main__":
    tyro.cli(main)
