"""`benchmark`: times each stage of training, and the whole."""

import contextlib
import dataclasses
import functools
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bilevel_jax.algorithms.learner import Learner
from bilevel_jax.benchmarks.peak_flops import measure_peak_flops
from bilevel_jax.benchmarks.stepping import build_random_play, build_stepper
from bilevel_jax.benchmarks.timing import Timing, time_call
from bilevel_jax.builder import build_experiment
from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.config import BENCHMARK_SIZES, Config, update_config
from bilevel_jax.defaults import get_values
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.chunking import ChunkPlan
from bilevel_jax.execution.compute import select_compute_config
from bilevel_jax.execution.executors import Executor
from bilevel_jax.execution.parallel import ReplicatedFunction, replicate
from bilevel_jax.models.candidates import build_tree, repeat_tree
from bilevel_jax.policies.language import LanguageScorer, TokenInput
from bilevel_jax.policies.policy import Network
from bilevel_jax.runs.trainer import Trainer
from bilevel_jax.types import DEVICE_AXIS, PAD_TOKEN, Params, Prediction, PyTree, Samples
from envs_jax import Environment

BENCHMARK_CONFIG = Config(**BENCHMARK_SIZES)
UNIQUE_INPUT_TOKENS, UNIQUE_INPUT_CHUNKS = 96, 4
ENV_STEPS = 2**18


class Stage(NamedTuple):
    """The `timing` of an `amount` of a `unit`, which needed `flops` of a plain model."""

    name: str
    timing: Timing
    amount: int
    unit: str
    flops: float = 0.0


def benchmark(
    config: Config = BENCHMARK_CONFIG,
    *,
    scale: Sequence[int] = (),
    random_weights: bool = False,
    trace: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Measures training as `config` describes it, and returns plain values.

    Args:
      config: the options. Its first `iterations` iterations are timed, after compiling.
      scale: other numbers of environments at which to time the whole iteration.
      random_weights: whether to use random weights and a word-level tokenizer, and so no hub.
      trace: a directory for a JAX profiler trace of one iteration.
    """
    if config.algorithm != "ppo":  # Its rollout is as long as an episode.
        config = dataclasses.replace(config, rollout_steps=Config.rollout_steps)
    scaled_configs = [update_config(config, num_envs=count) for count in sorted(set(scale))]
    if config.total_iterations < 1:
        raise BilevelError("A benchmark needs at least 1 iteration.")
    trainer = build_trainer(config, random_weights)
    if not trainer.collector.jittable:
        raise BilevelError(
            f"{config.env_name} runs in worker processes, but bench needs it jitted."
        )
    compute = trainer.experiment.model.backbone.compute
    rows = list(map(_build_row, _time_environment(trainer)))
    training_stages, counts = time_training(trainer, trace)
    rows += map(_build_row, training_stages)
    scaling = {trainer.config.num_envs: rows[-1]["rate"]}
    for name, (function, count, flops) in build_unique_input_passes(trainer).items():
        rows.append(_build_row(Stage(name, time_call(function, 3), count, "inputs", flops)))
    peak_flops = measure_peak_flops(compute)
    for row in rows:
        row["matrix_share"] = row.pop("flops") / row["seconds"] / peak_flops or None
    for other in scaled_configs:
        if other.num_envs not in scaling:
            other_trainer = build_trainer(other, random_weights)
            scaling[other.num_envs] = _build_row(time_training(other_trainer)[0][-1])["rate"]
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "jax": jax.__version__,
        "precision": compute.precision,
        "random_weights": random_weights,
        "matrix_rate": peak_flops,
        "stages": rows,
        "inputs": counts,
        "scaling": [{"num_envs": count, "rate": scaling[count]} for count in sorted(scaling)],
        "config": get_values(trainer.config) | {"env": config.env_name},
    }


def build_trainer(
    config: Config, random_weights: bool = False, compute: ComputeConfig | None = None
) -> Trainer:
    """Returns what `train` runs, without a run directory."""
    return Trainer(build_experiment(config, compute=compute, random_weights=random_weights))


def time_training(
    trainer: Trainer, trace: str | os.PathLike[str] | None = None
) -> tuple[list[Stage], dict[str, float]]:
    """Returns the mean rollout, update and iteration of a new run, and its mean input counts."""
    config, programs, base_params = trainer.config, trainer.programs, trainer.base_params

    def run_iterations(count: int) -> Iterator[tuple[float, float, dict[str, Any]]]:
        state = jax.block_until_ready(trainer.init_state())
        for _ in range(count):
            start_time = time.perf_counter()
            state, trajectory = jax.block_until_ready(programs.collect_rollout(base_params, state))
            split_time = time.perf_counter()
            state, action_metrics = programs.update_action_policy(base_params, state, trajectory)
            state, prompt_metrics = programs.update_prompt_policy(base_params, state, trajectory)
            metrics = jax.device_get(action_metrics | prompt_metrics)
            yield split_time - start_time, time.perf_counter() - split_time, metrics

    (first,) = run_iterations(1)
    *seconds, metrics = zip(*run_iterations(config.total_iterations), strict=True)
    with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
        list(run_iterations(1 if trace else 0))
    timings = [
        Timing(float(np.mean(durations)), max(first[stage] - durations[0], 0.0))
        for stage, durations in enumerate(seconds)
    ]
    names = [name for name in metrics[0] if name.endswith(("_inputs", "_input_tokens"))]
    counts = {name: float(np.mean([line[name] for line in metrics])) for name in names}

    step_count, rollout, update = round(np.mean([m["steps_taken"] for m in metrics])), 0.0, 0.0
    model, actions = trainer.experiment.model, trainer.experiment.env.actions  # type: ignore[union-attr]
    tree = build_tree(actions, model.tokenizer.encode_untrusted(actions))
    batch_size = config.num_envs * config.rollout_steps
    gradient_steps = config.epochs * batch_size // (config.minibatch_size or batch_size)
    for policy, node_count in (("action", len(tree.nodes)), ("prompt", 1)):
        if token_count := counts[f"{policy}_input_tokens"]:
            flops = model.backbone.count_flops(token_count, node_count)
            rollout += flops * counts[f"{policy}_scored_inputs"]
            update += 2 * flops * gradient_steps * counts[f"{policy}_distinct_inputs"]
    total = Timing(*np.sum(timings, 0).tolist())
    return [
        Stage("rollout", timings[0], step_count, "steps", rollout),
        Stage("update", timings[1], step_count, "steps", update),
        Stage("iteration", total, step_count, "steps", rollout + update),
    ], counts


def build_unique_input_passes(
    trainer: Trainer, lengths: Sequence[int] = (), compute: ComputeConfig | None = None
) -> dict[str, tuple[Callable[[], PyTree], int, float]]:
    """Returns the trainer's scoring and gradient on inputs that never repeat, of these `lengths`.

    Each is a function without arguments, its number of inputs, and its FLOPs. By default,
    `compute` is what an environment with such inputs gets.
    """
    model, config = trainer.experiment.model, trainer.config
    compute = compute or select_compute_config(
        model.backbone, config.precision, config.chunk_tokens
    )
    scorer = LanguageScorer(model.backbone.with_compute(compute), model.tokenizer, config.lora)
    chunk_size = scorer.get_chunk_size(width := max(lengths, default=UNIQUE_INPUT_TOKENS), 1)
    lengths = lengths or [width] * UNIQUE_INPUT_CHUNKS * chunk_size * jax.device_count()
    generator, count = np.random.default_rng(0), len(lengths)
    tokens = generator.integers(3, model.backbone.vocab_size, (count, width), np.int32)
    tokens[np.arange(width) >= np.array(lengths)[:, None]] = PAD_TOKEN
    trees = repeat_tree(build_tree("abcd", [[3], [4], [5], [6]]), count)
    ones: Any = np.ones((count, 4), np.float32)
    inputs, old = TokenInput(tokens, trees, ones > 0), Prediction(ones, ones[:, 0])
    actions: Any = generator.integers(4, size=(count, 1), dtype=np.int32)
    samples = Samples(inputs, old, actions, ones[:, :1], ones[:, 0])
    params = jax.jit(scorer.init)(jax.random.key(0), model.base_params)
    params = jax.tree.map(lambda x: x + generator.normal(0, 0.01, x.shape).astype(x.dtype), params)
    policy = dataclasses.replace(config.action, clip=1e9)  # Every sample then has a gradient.
    executor = Executor(compute, DEVICE_AXIS)
    min_width, predict = min(lengths), functools.partial(scorer.predict, policy)

    def plan_chunks(inputs: TokenInput) -> ChunkPlan:
        return scorer.plan_chunks((inputs.tokens != PAD_TOKEN).sum(1), min_width, width, 1)

    def score(base_params: Params, params: Params, samples: Samples) -> Prediction:
        function, inputs = functools.partial(predict, base_params, params), samples.inputs
        return executor.apply(function, inputs, inputs.valid[:, 0], None, plan_chunks(inputs))[0]

    network = Network(scorer.init, lambda view: None, predict, plan_chunks)
    learner = Learner(lambda _: network, 1, executor=executor)
    passes = {
        "scoring": score,
        "scoring and gradient": functools.partial(learner.compute_gradient, policy),
    }
    arguments = replicate((model.base_params, params, samples))
    flops = sum(model.backbone.count_flops(length, 1) for length in lengths)
    return {  # With no gradient for the frozen weights, a backward pass counts as a forward one.
        name: (functools.partial(ReplicatedFunction(function), *arguments), count, factor * flops)  # type: ignore[arg-type]
        for factor, (name, function) in enumerate(passes.items(), 1)
    }


def _time_environment(trainer: Trainer) -> Iterator[Stage]:
    env, count = trainer.experiment.env, trainer.config.num_envs
    assert isinstance(env, Environment)
    step_count = max(ENV_STEPS // count, 16)
    tokenizers = {"environment": None, "environment and tokens": trainer.experiment.model.tokenizer}
    for name, tokenizer in tokenizers.items():
        play = build_random_play(build_stepper(env, tokenizer), count, step_count)
        yield Stage(name, time_call(play, 0.5), count * step_count, "steps")


def _build_row(stage: Stage) -> dict[str, Any]:
    return {
        "stage": stage.name,
        "seconds": stage.timing.seconds,
        "rate": stage.amount / stage.timing.seconds,
        "unit": stage.unit,
        "compile_seconds": stage.timing.compile_seconds,
        "peak_memory_bytes": get_peak_memory(),
        "flops": stage.flops,
    }


def get_peak_memory() -> int:
    """Returns the most that the first device has held so far; on a CPU, the whole process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
