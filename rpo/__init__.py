"""PRAct agents and Reflective Principle Optimization (Liu et al., 2024). It imports no JAX."""

from envs_jax.common.errors import RpoError
from rpo.benchmark import Action, Benchmark, Episode, Step, Task
from rpo.benchmarks import load
from rpo.errors import ServerFault
from rpo.evaluation import evaluate
from rpo.llm.options import LLM
from rpo.mcp import connect_mcp
from rpo.optimization import optimize
from rpo.principles import read_principles
from rpo.run import Result
from rpo.statistics import compare_episodes
from rpo.tools import Done, with_tools

__all__ = [
    "LLM",
    "Action",
    "Benchmark",
    "Done",
    "Episode",
    "Result",
    "RpoError",
    "ServerFault",
    "Step",
    "Task",
    "compare_episodes",
    "connect_mcp",
    "evaluate",
    "load",
    "optimize",
    "read_principles",
    "with_tools",
]
