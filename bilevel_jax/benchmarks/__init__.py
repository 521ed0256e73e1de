"""Measures speed: the function behind `bilevel bench`, and what the experiments share with it."""

from bilevel_jax.benchmarks.peak_flops import measure_peak_flops as measure_peak_flops
from bilevel_jax.benchmarks.stages import BENCHMARK_CONFIG as BENCHMARK_CONFIG
from bilevel_jax.benchmarks.stages import build_trainer as build_trainer
from bilevel_jax.benchmarks.stages import build_unique_input_passes as build_unique_input_passes
from bilevel_jax.benchmarks.stages import get_peak_memory as get_peak_memory
from bilevel_jax.benchmarks.stages import time_training as time_training
from bilevel_jax.benchmarks.stepping import Stepper as Stepper
from bilevel_jax.benchmarks.stepping import build_random_play as build_random_play
from bilevel_jax.benchmarks.stepping import build_stepper as build_stepper
from bilevel_jax.benchmarks.timing import time_call as time_call
from bilevel_jax.benchmarks.timing import time_once as time_once
