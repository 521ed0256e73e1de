"""Reflexion (Shinn et al., 2023) and ExpeL (Zhao et al., 2024), built on `Agent`."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence

from envs_jax.common.errors import RpoError
from rpo.agent import Agent
from rpo.benchmark import Benchmark, Episode
from rpo.errors import ContextOverflowError, ServerFault, UnusableReplyError
from rpo.llm.client import Client
from rpo.revision import Reviser, format_transcript

Similarity = Callable[[str, str], float]

MAX_REFLECTIONS = 3
SUCCESS_GROUP_SIZE, MAX_OPERATIONS, MAX_INSIGHTS, EXAMPLE_COUNT = 8, 4, 25, 2

EDIT_INSIGHTS = (
    "Insights so far:\n{}\n\nFrom the attempts above, improve this list of general insights, which "
    f"should help on any task. Write at most {MAX_OPERATIONS} lines, each one of:\n"
    "ADD: <new insight>\nEDIT <number>: <better insight>\nUPVOTE <number>\nDOWNVOTE <number>"
)


def run_reflexion(
    agent: Agent, client: Client, benchmark: Benchmark, index: int, sample: str, trials: int
) -> list[Episode]:
    """Retries one task until it succeeds. Each attempt sees the latest reflections."""
    reviser = Reviser(client, benchmark.instructions, agent.get_actions(benchmark))
    attempts, reflections = [agent.run_episode(client, benchmark, index, sample)], []
    while len(attempts) < trials and not ((last := attempts[-1]).success or last.fault):
        trial_sample = f"{sample}/trial {last.trial}"
        try:
            reflections.append(reviser.reflect({}, last, f"{trial_sample}/{index}"))
        except (UnusableReplyError, ContextOverflowError):
            break  # These are no faults of the server, so the failed attempt is scored.
        except ServerFault as fault:
            episode = Episode(last.goal, [], fault=str(fault))
        else:
            notes = "\n".join(["Advice from earlier attempts:", *reflections[-MAX_REFLECTIONS:]])
            advised_agent = dataclasses.replace(agent, notes=notes)
            episode = advised_agent.run_episode(client, benchmark, index, trial_sample)
        attempts.append(episode._replace(trial=last.trial + 1))
    return attempts


def compute_jaccard_similarity(first: str, second: str) -> float:
    """Returns the Jaccard index of the sets of words in two texts."""
    left, right = (set(re.findall(r"\w+", text.casefold())) for text in (first, second))
    return len(left & right) / max(len(left | right), 1)


@dataclasses.dataclass(frozen=True)
class Experience:
    """The insights and successful episodes from ExpeL's training tasks."""

    insights: Sequence[str]
    successes: Sequence[Episode]

    def configure_agent(self, agent: Agent, goal: str, similarity: Similarity) -> Agent:
        """Returns `agent` with the insights, and the successes most similar to `goal`."""
        nearest = sorted(self.successes, key=lambda episode: -similarity(goal, episode.goal))
        insights = _format_numbered_list(self.insights)
        notes = insights and f"Insights from earlier tasks:\n{insights}"
        return dataclasses.replace(agent, notes=notes, examples=nearest[:EXAMPLE_COUNT])


def build_experience(reviser: Reviser, attempts: Sequence[Sequence[Episode]]) -> Experience:
    """Edits the insights for each pair of failure and success, and each group of successes."""
    solved = [episodes for episodes in attempts if episodes[-1].success]
    successes = [episodes[-1] for episodes in solved]
    groups = [[failure, episodes[-1]] for episodes in solved for failure in episodes[:-1]]
    groups += map(list, itertools.batched(successes, SUCCESS_GROUP_SIZE))
    insights: dict[str, int] = {}
    faults = []
    for index, group in enumerate(groups):
        sections = {f"Attempt {n}": format_transcript(e, True) for n, e in enumerate(group, 1)}
        request = EDIT_INSIGHTS.format(_format_numbered_list(list(insights)) or "None.")
        try:
            reply = reviser.request_text("optimizer", {}, sections, request, f"insights/{index}")
            insights = edit_insights(insights, reply)
        except ServerFault as fault:
            faults.append(fault)
    if faults and len(faults) == len(groups):
        raise RpoError(f"Every optimiser call failed. {faults[-1]}")
    return Experience(list(insights), successes)


def edit_insights(insights: dict[str, int], reply: str) -> dict[str, int]:
    """Applies a reply's operations to the insights and their counts, and sorts them by count."""
    rows: list[list] = [list(row) for row in insights.items()]
    pattern = r"(?im)^[\W\d]*(add|edit|upvote|downvote)\b[ <]*(\d*)[>*]*:?\**(.*)"
    for operation, number, text in re.findall(pattern, reply)[:MAX_OPERATIONS]:
        operation, text = operation.lower(), text.strip()
        if operation == "add" and text:
            rows.append([text, 2])
        elif operation != "add" and 1 <= float(number or 0) <= len(insights):
            row = rows[int(float(number)) - 1]
            row[0] = text if operation == "edit" and text else row[0]
            row[1] += 1 if operation != "downvote" else -3 if len(insights) >= MAX_INSIGHTS else -1
    counts: dict[str, int] = {}
    for text, count in sorted(rows, key=lambda row: -row[1]):
        counts.setdefault(text, count)
    return {text: count for text, count in counts.items() if count > 0}


def _format_numbered_list(texts: Sequence[str]) -> str:
    return "\n".join(f"{number}. {text}" for number, text in enumerate(texts, 1))
