"""The Tower of Hanoi. The world is each disk's rod, `[disks]`, the smallest disk first."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.common.errors import EnvError
from envs_jax.environment import Environment, Outcome
from envs_jax.phrases import ThoughtSource, join_phrases, thoughts_by_question
from envs_jax.rendering import DARK_COLOR, LIGHT_COLOR, Grid, Tile
from envs_jax.sampling import sample_index
from envs_jax.tasks import grids

RODS, TARGET_ROD = "ABC", 2
MOVES = tuple(itertools.permutations(range(3), 2))
MAX_DISKS = 8
ILLEGAL_REWARD = -0.1
COLORS = ("#c8453b", "#d07a1f", "#2e9158", "#2563c9", "#7c4dbd", "#16808a", "#b0457f", "#6b7530")


class Hanoi(Environment):
    """Move a tower of disks to rod C, never putting a disk on a smaller one.

    Observation: the disks on each rod, from the bottom up. Disk 1 is the smallest.
    Actions: A to B, A to C, B to A, B to C, C to A, C to B. An illegal move changes nothing.
    Reward: 1 when solved, -0.1 for an illegal move, otherwise 0.
    End: when all disks are on C (success).

    Args:
      disks: from 2 to 8.
      random_start: whether to start from any unsolved position, instead of a tower on A.
      time_limit: by default 4 (2^disks - 1) + 2.
    """

    actions = tuple(f"{RODS[source]} to {RODS[target]}" for source, target in MOVES)
    version = 2
    action_request = "Question: how should you move?"
    questions = (
        "Where is disk 1?",
        "Which disk matters most?",
        "Which move is best?",
        "How far is the end?",
    )

    def __init__(
        self, disks: int = 3, random_start: bool = False, time_limit: int | None = None
    ) -> None:
        if disks not in range(2, MAX_DISKS + 1):
            raise EnvError(f"disks must be from 2 to {MAX_DISKS}, not {disks}.")
        self.disks = disks = int(disks)
        self.random_start = random_start
        self.time_limit = 4 * (2**disks - 1) + 2 if time_limit is None else time_limit
        self.expert_action = lambda world: _compute_solution(world)[0]
        self._bits, self._digits = 2 ** np.arange(disks), 3 ** np.arange(disks)
        # A rod's phrase is indexed by the bit mask of its disks.
        stacks = [
            " ".join(str(disk + 1) for disk in reversed(range(disks)) if bits >> disk & 1)
            for bits in range(2**disks)
        ]
        self.phrases = [[f"Rod {rod} has {text or 'nothing'}." for text in stacks] for rod in RODS]
        worlds = np.arange(3**disks)[:, None] // self._digits % 3
        observations = np.stack([(worlds == rod) @ self._bits for rod in range(3)], axis=1)
        self.situations = [join_phrases(self.phrases, indices) for indices in observations]
        self.task = (
            f"Solve the Tower of Hanoi: move all {disks} disks to rod C. Disk 1 is the smallest, "
            "and a rod's disks are listed from the bottom up. A move such as A to B puts the top "
            "disk of rod A on rod B. A disk may never lie on a smaller one."
        )

    def start(self, key: Array) -> Array:
        # In base 3, the solved position is the last.
        index = sample_index(key, 3**self.disks - 1) if self.random_start else jnp.int32(0)
        return index // self._digits % 3

    def transition(self, key: Array, world: Array, action: Array) -> Outcome:
        source, target = jnp.asarray(MOVES)[action]
        top = self._get_top_disk(world, source)
        is_legal = top < self._get_top_disk(world, target)
        world = jnp.where(is_legal & (jnp.arange(self.disks) == top), target, world)
        solved = jnp.all(world == TARGET_ROD)
        return Outcome(world, jnp.where(is_legal, solved, ILLEGAL_REWARD), solved, solved)

    def legal_moves(self, world: Array) -> Array:
        """Returns the mask `[6]` of the actions that move a disk, for use with `mask_actions`."""
        top_disks = [self._get_top_disk(world, rod) for rod in range(3)]
        return jnp.stack([top_disks[source] < top_disks[target] for source, target in MOVES])

    def describe(self, world: Array) -> Array:
        return jnp.stack([jnp.sum((world == rod) * self._bits) for rod in range(3)])

    def symbolic(self, world: Array) -> Array:
        return jax.nn.one_hot(world, 3).ravel()

    def situation(self, world: Array) -> Array:
        return jnp.sum(world * self._digits)

    def thought_sources(self) -> dict[str, ThoughtSource]:
        solved, numbers = "The tower is done.", range(1, self.disks + 1)

        def find_largest(world: Array) -> Array:
            """Returns the number of the largest disk that is not on C, or 0."""
            return jnp.max((world != TARGET_ROD) * np.array(numbers))

        def get_subgoal(world: Array) -> Array:
            source, target = jnp.asarray(MOVES)[_compute_solution(world)[0]]
            return (find_largest(world) > 0) * (1 + 3 * self._get_top_disk(world, source) + target)

        smallest = [f"It is on rod {rod}." for rod in RODS], lambda world: world[0]
        priority = [solved, *(f"Disk {disk} is not yet on C." for disk in numbers)], find_largest
        move_texts = [solved, *(f"You should move {action}." for action in self.actions)]
        advice = (
            move_texts,
            lambda world: (find_largest(world) > 0) * (1 + _compute_solution(world)[0]),
        )
        goals = [f"Disk {number} needs to get to {rod}." for number in numbers for rod in RODS]
        lengths = [grids.format_count(count, "move") for count in range(2**self.disks)]
        distance = (
            [f"It is {length} away." for length in lengths],
            lambda world: _compute_solution(world)[1],
        )
        hint = [solved, *goals], get_subgoal
        return {
            "expert": thoughts_by_question(smallest, priority, advice, distance),
            "guide": thoughts_by_question(smallest, priority, hint, distance),
        }

    def draw(self, world: Array) -> Grid:
        def build_tile(disk: int) -> Tile:
            return Tile(f"{'=' * (disk + 1)}{disk + 1}{'=' * (disk + 1)}", COLORS[disk])

        columns = []
        for rod, name in enumerate(RODS):
            stack = [build_tile(disk) for disk in range(self.disks) if world[disk] == rod]
            label = Tile(name, DARK_COLOR, LIGHT_COLOR)
            columns.append([*[Tile("|")] * (self.disks - len(stack)), *stack, label])
        return list(zip(*columns, strict=True))

    def variation(self, generator: np.random.Generator) -> dict[str, Any]:
        return {"random_start": True}

    def _get_top_disk(self, world: Array, rod: Array | int) -> Array:
        """Returns the index of the smallest disk on `rod`, or `disks` if it is empty."""
        return jnp.min(jnp.where(world == rod, jnp.arange(self.disks), self.disks))


def _compute_solution(world: Array) -> tuple[Array, Array]:
    """Returns the first action of the shortest solution, and its length.

    A disk that is not on its target needs all smaller ones on the third rod, which becomes theirs.
    """
    target, action, length = jnp.int32(TARGET_ROD), jnp.int32(0), jnp.int32(0)
    for disk in reversed(range(len(world))):
        rod = world[disk]
        misplaced = rod != target
        action = jnp.where(misplaced, 2 * rod + target - (target > rod), action)
        target = jnp.where(misplaced, 3 - rod - target, target)
        length += misplaced * 2**disk
    return action, length
