"""Checks the tuned path against the portable one, and times both beside PyTorch + PEFT.

python experiments/throughput/compare.py [--random-weights]

Run it on a quiet machine. It prints the table of docs/speed.md, and exits with 1 if a check fails.
"""

import dataclasses
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device.

import jax
import numpy as np
import torch
import tyro
from torch_baseline import DEVICE, Setting, TorchPolicy, TorchTrainer

from bilevel_jax import ComputeConfig, PromptConfig, benchmarks
from bilevel_jax.execution.compute import select_compute_config
from bilevel_jax.reports import format_markdown_table
from bilevel_jax.types import PAD_TOKEN

IS_CPU = DEVICE == "cpu"
BATCH_TOKENS = (1536, 3072) if IS_CPU else (32_768, 65_536)  # The baseline gets the better one.
INPUT_COUNT = 48 if IS_CPU else 2728  # Mixed lengths get twice as many, to sort them well.
LENGTHS = {
    "one-length": [96] * INPUT_COUNT,
    "mixed-lengths": np.random.default_rng(0).integers(32, 97, 2 * INPUT_COUNT).tolist(),
}
# Environments x steps. The baseline computes every sample, so a few steps give its rate.
OUR_SIZE, BASELINE_SIZE = ((32, 40), (32, 3)) if IS_CPU else ((8192, 32), (2048, 4))
# The peer's work: both adapters get a gradient in every iteration, and nothing is distilled.
PEER_ALGORITHM: Any = {"keep_thoughts": True, "prompt": PromptConfig(estimator="expected")}
# Relative errors, which allow for bfloat16. In training, some sampled actions differ too.
TOLERANCES = {"scores": 0.03, "gradient": 0.1, "entropy in training": 0.1}

type Row = dict[str, Any]


def compute_relative_error(actual: Any, expected: Any) -> float:
    actual, expected = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (actual, expected)
    )
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def time_in_turns[Name](steps: dict[Name, Callable[[], Any]], turn_count: int) -> dict[Name, float]:
    """Returns each step's median seconds after a first call. A shared machine's speed drifts."""
    turns = [
        {name: benchmarks.time_once(step) for name, step in steps.items()}
        for _ in range(1 + turn_count)
    ]
    return {name: statistics.median(turn[name] for turn in turns[1:]) for name in steps}


def select_setting(config: Any, model: Any, lengths: list[int]) -> Setting:
    """Returns the baseline's fastest precision and batch size. Emulated bfloat16 never wins."""
    has_bfloat16 = model.backbone.compute.precision == "bfloat16"
    precisions = ("autocast", "bfloat16") if has_bfloat16 else ("float32",)
    sizes = [round(token_count / max(lengths)) for token_count in BATCH_TOKENS]
    settings = [Setting(precision, size) for precision in precisions for size in sizes]
    seconds = time_in_turns({s: build_torch_step(s, config, model, lengths) for s in settings}, 1)
    return min(settings, key=seconds.__getitem__)


def build_torch_step(
    setting: Setting, config: Any, model: Any, lengths: list[int], compiled: bool = False
) -> Callable[[], Any]:
    """Returns the baseline's forward and backward pass over inputs of these `lengths`."""
    policy = TorchPolicy(config, model, config.action, ("left", "down", "right", "up"), setting)
    if compiled:
        policy.compile_blocks()
    tokens = torch.randint(3, model.backbone.vocab_size, (len(lengths), max(lengths)))
    tokens[torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]] = PAD_TOKEN
    batches = policy.split_by_length(tokens.to(DEVICE))

    def compute_gradient() -> None:
        for _, batch in batches:
            policy.predict(batch)[0].entropy().sum().backward()
        policy.params[0].grad.sum().item()  # Waits for a GPU.

    return compute_gradient


def compare_unique_inputs(
    build: Callable[..., Any], names: list[str], errors: Row, changes: Row
) -> dict[str, Row]:
    """Forward and backward passes on inputs that never repeat, in inputs a second."""
    tuned, portable = build(), build(compute=ComputeConfig())
    config, model, rows = tuned.config, tuned.experiment.model, {}
    tuned_compute = dataclasses.replace(select_compute_config(model.backbone), **changes)
    peak_flops = benchmarks.measure_peak_flops(model.backbone.compute)
    torch_step = functools.partial(build_torch_step, config=config, model=model)
    setting = select_setting(config, model, LENGTHS["one-length"])
    for name in names:
        ours, reference = (
            benchmarks.build_unique_input_passes(trainer, LENGTHS[name], compute)
            for trainer, compute in ((tuned, tuned_compute), (portable, ComputeConfig()))
        )
        step, count, flops = ours["scoring and gradient"]
        portable_step = jax.default_matmul_precision("highest")(
            reference["scoring and gradient"][0]
        )
        with jax.default_matmul_precision("highest"):
            expected = jax.nn.log_softmax(reference["scoring"][0]().logits)
        scores = jax.nn.log_softmax(ours["scoring"][0]().logits), expected
        gradients = step()[1].adapter, portable_step()[1].adapter
        for key, pair in (("scores", scores), ("gradient", gradients)):
            errors[key] = float(np.maximum(errors.get(key, 0), compute_relative_error(*pair)))
        steps = {"tuned": step} | ({"portable": portable_step} if name == names[0] else {})
        steps["eager"] = torch_step(setting, lengths=LENGTHS[name])
        steps["compiled"] = torch_step(setting, lengths=LENGTHS[name], compiled=True)
        rows[name] = {k: count / seconds for k, seconds in time_in_turns(steps, 2).items()}
        rows[name] |= {"utilization": flops / count * rows[name]["tuned"] / peak_flops}
        print(name, rows[name], setting, flush=True)
    return rows


def compare_training(
    build: Callable[..., Any], env: str, errors: Row, count: int, step_counts: tuple[int, int]
) -> Row:
    """`count` iterations with both policies learning, in environment steps a second."""
    size = {"env": env, "num_envs": OUR_SIZE[0], "rollout_steps": step_counts[0]}
    trainer = build(**size)
    rate, metrics = run_training(trainer, count)
    row = {"tuned": rate}
    if env == "frozen-lake":
        with jax.default_matmul_precision("highest"):
            row["portable"], expected = run_training(build(compute=ComputeConfig(), **size), count)
        entropies = (
            [(m["action_entropy"], m["prompt_entropy"]) for m in run] for run in (metrics, expected)
        )
        errors["entropy in training"] = compute_relative_error(*entropies)
    config = dataclasses.replace(trainer.config, num_envs=BASELINE_SIZE[0])
    model, token_count = trainer.experiment.model, round(float(metrics[0]["action_input_tokens"]))
    setting = select_setting(config, model, [token_count] * (max(BATCH_TOKENS) // token_count))
    baseline = TorchTrainer(config, model, setting)
    baseline.run_iteration(1)
    seconds = benchmarks.time_once(lambda: baseline.run_iteration(step_counts[1]))
    row["eager"] = BASELINE_SIZE[0] * step_counts[1] / seconds
    print(env, row, setting, flush=True)
    return row


def run_training(trainer: Any, iteration_count: int) -> tuple[float, list[Row]]:
    """Returns the steps a second of a new run, once compiled, and its metrics."""
    trainer.precompile(state := trainer.init_state(), evaluation=False)
    trainer.wait_for_compilation()
    if not IS_CPU:  # A GPU loads each kernel at its first launch.
        jax.block_until_ready(trainer.run_iteration(trainer.init_state()))
    start_time, metrics = time.perf_counter(), []
    for _ in range(iteration_count):
        state, line = trainer.run_iteration(state)
        metrics.append(jax.device_get(line))
    step_count = iteration_count * trainer.config.num_envs * trainer.config.rollout_steps
    return step_count / (time.perf_counter() - start_time), metrics


def format_table(rows: dict[str, Row]) -> str:
    columns = {
        "eager": "PyTorch eager",
        "compiled": "torch.compile",
        "portable": "Portable",
        "tuned": "Tuned",
    }
    table = [["Work", *columns.values(), "Ratio", "Of peak"]]
    for name, row in rows.items():
        rates = [f"{row[key]:,.{int(row[key] < 100)}f}" if key in row else "" for key in columns]
        ratio = row["tuned"] / max(row["eager"], row.get("compiled", 0))
        utilization = f"{row['utilization']:.0%}" if "utilization" in row else ""
        table.append([name, *rates, f"{ratio:,.{1 if ratio < 1000 else 0}f}x", utilization])
    return format_markdown_table(table)


def main(
    work: tuple[str, ...] = (*LENGTHS, "frozen-lake", "hanoi"),
    model: str = benchmarks.BENCHMARK_CONFIG.model,
    unique_inputs_model: str | None = None,
    attention: Literal["xla", "cudnn"] | None = None,
    iterations: int = 4,
    rollout_steps: tuple[int, int] = (OUR_SIZE[1], BASELINE_SIZE[1]),
    random_weights: bool = False,
    out: Path | None = None,
) -> None:
    """Runs the comparison.

    Args:
      work: `one-length`, `mixed-lengths`, and names of environments with `expert` thoughts.
      model: a Hugging Face name or a directory.
      unique_inputs_model: another model for the inputs that never repeat.
      attention: another implementation to check and time on those inputs.
      iterations: how many of a new run's iterations are timed.
      rollout_steps: the steps of each environment in one of those, and in the peer's.
      random_weights: use random weights and a word-level tokenizer, and so no model hub.
      out: a JSON file for the results.
    """

    def build_trainer(compute: ComputeConfig | None = None, **options: Any) -> Any:
        options.setdefault("model", model)
        config = dataclasses.replace(benchmarks.BENCHMARK_CONFIG, **PEER_ALGORITHM, **options)
        return benchmarks.build_trainer(config, random_weights, compute)

    rows: dict[str, Row] = {}
    errors: Row = {}
    if names := [name for name in work if name in LENGTHS]:
        build = functools.partial(build_trainer, model=unique_inputs_model or model)
        rows |= compare_unique_inputs(
            build, names, errors, {"attention": attention} if attention else {}
        )
    rows |= {
        env: compare_training(build_trainer, env, errors, iterations, rollout_steps)
        for env in work
        if env not in LENGTHS
    }
    versions = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, PyTorch {torch.__version__}"
    print(f"\n{versions}\n\n{format_table(rows)}\n")
    for name, error in errors.items():
        print(f"Relative error of the {name}: {error:.2g} (at most {TOLERANCES[name]})")
    if out:
        out.write_text(
            json.dumps({"setup": versions, "rows": rows, "errors": errors}, indent=1) + "\n"
        )
    sys.exit(not all(error <= TOLERANCES[name] for name, error in errors.items()))


if __name__ == "__main__":
    tyro.cli(main)
