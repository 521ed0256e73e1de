"""The agent loop: Eq. 1 of PRAct (Liu et al., 2024). Act, CoT and ReAct are its settings."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence

from envs_jax.common.errors import RpoError
from rpo.benchmark import Action, Benchmark, Episode, Schema, Step, TextEnv
from rpo.errors import ContextOverflowError, ServerFault, UnusableReplyError
from rpo.llm.client import Client
from rpo.llm.responses import Messages
from rpo.options import Style
from rpo.replies import parse_actions
from rpo.tool_calls import build_call_messages, build_tool_list

THINK = Action("think", "think(thought: str)", "Reason about what to do next. It changes nothing.")
THINK_SCHEMA = {
    "type": "object",
    "properties": {"thought": {"type": "string"}},
    "required": ["thought"],
}
NATIVE_FORMATS = {
    "act": "Reply with a tool call.",
    "cot": "Write your reasoning, and then call a tool.",
    "react": "Reply with a tool call. You may call think before each other tool.",
}
REPLY_FORMATS = {
    "act": "Reply with one line:\nAction: <one action>",
    "cot": "Reply with two lines:\nThought: <your reasoning>\nAction: <one action>",
    "react": "Reply with one line:\nAction: <one action>\nYou may think before each other action.",
}
EXAMPLE_HEADER = "An example, whose names and ids are of no use in other tasks:"
MAX_OBSERVATION_LENGTH, MIN_OBSERVATION_LENGTH = 8000, 250  # Characters.
MISSING_ACTION = "(no complete action)"


@dataclasses.dataclass(frozen=True)
class Agent:
    """The prompt configuration of the executor.

    Attributes:
      style: `act` only acts, `cot` reasons and acts in one reply, `react` has a `think` action.
      principles: by action. With them, `react` is PRAct.
      notes: further context, such as reflections on earlier attempts.
      examples: episodes to show after the benchmark's own.
      native_tools: whether the actions are sent as `tools`, and the steps as calls and results.
    """

    style: Style = "react"
    principles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notes: str = ""
    examples: Sequence[Episode] = ()
    native_tools: bool = False

    def get_actions(self, benchmark: Benchmark) -> list[Action]:
        return [*benchmark.actions, *[THINK] * (self.style == "react")]

    def run_episode(self, client: Client, benchmark: Benchmark, index: int, sample: str) -> Episode:
        """Runs `benchmark.tasks[index]`. The same `sample` replays the episode from the cache."""
        task, steps, env = benchmark.tasks[index], list[Step](), None
        try:
            env = benchmark.start(task)
            observation, info = env.reset()
            episode = Episode(task.goal, steps, _format_observation(observation, info, benchmark))
            total_reward, success, step_count = 0.0, False, 0
            pending, invalid_actions = list[tuple[str, str]](), []
            while step_count < benchmark.max_steps:
                step_sample = f"{sample}/{index}/{len(steps)}"
                pending = pending or self._request_actions(client, benchmark, episode, step_sample)
                thought, action = pending.pop(0)
                # A thought costs no step, but a second consecutive one does.
                is_thought = self.style == "react" and thought and not action
                if is_thought and (not steps or steps[-1].action):
                    steps.append(Step("", "", thought))
                    continue
                step_count += 1
                action, (observation, reward, *done_flags, info) = _step_env(env, action, info)
                if not is_thought and (cause := info.get("invalid_action")):
                    invalid_actions.append((action, _refine_cause(action, cause)))
                if is_thought:
                    action, observation, thought = f'think("{thought}")', "Now act.", ""
                observation = _format_observation(observation, info, benchmark)
                steps.append(Step(action, observation, thought))
                total_reward += float(reward)
                success |= bool(info.get("success"))
                if any(done_flags):
                    break

        except ServerFault as fault:
            return Episode(task.goal, steps, fault=str(fault))
        finally:
            getattr(env, "close", lambda: None)()
        if not math.isfinite(total_reward):
            raise RpoError(f"The reward of task {index} is {total_reward}.")
        episode = episode._replace(invalid_actions=tuple(invalid_actions))
        scored_episode = episode._replace(reward=total_reward, success=success)
        return scored_episode if benchmark.rewarded else episode

    def build_prompt(self, benchmark: Benchmark, episode: Episode) -> Messages:
        """The template T of Eq. 1. Constant parts come first, for the server's prefix cache."""
        # If an example is given as earlier turns, the model reuses its ids in the task.
        examples = [
            "\n".join([EXAMPLE_HEADER, *(text for _, text in self._build_turns(example))])
            for example in (*benchmark.examples, *self.examples)
        ]
        instructions = benchmark.instructions or "Solve the task, one action at a time."
        if self.native_tools:
            sections = [instructions, *examples, self.notes, NATIVE_FORMATS[self.style]]
            system = {"role": "system", "content": "\n\n".join(filter(None, sections))}
            return [system, *self._build_native_turns(benchmark, episode)]
        sections = [
            instructions,
            format_actions(self.get_actions(benchmark)),
            *examples,
            format_principles(self.principles),
            self.notes,
            REPLY_FORMATS[self.style],
        ]
        turns = [("system", "\n\n".join(filter(None, sections))), *self._build_turns(episode)]
        # Some chat templates reject consecutive turns of one role.
        return [
            {"role": role, "content": "\n\n".join(text for _, text in group)}
            for role, group in itertools.groupby(turns, lambda turn: turn[0])
        ]

    def build_tools(self, benchmark: Benchmark) -> list[dict]:
        """Returns the request's `tools`, which hold the principles, or none for text actions."""
        if not self.native_tools:
            return []
        return build_tool_list(
            self.get_actions(benchmark), _get_schemas(benchmark), self.principles
        )

    def _build_native_turns(self, benchmark: Benchmark, episode: Episode) -> Messages:
        schemas = _get_schemas(benchmark)
        messages = [{"role": "user", "content": f"Task: {episode.goal}\n{episode.opening}".strip()}]
        for number, (action, observation, thought) in enumerate(episode.steps):
            if not action:
                action, observation, thought = f"think({thought!r})", "OK.", ""
            messages += build_call_messages(number, thought, action, observation, schemas)
        return messages

    def _build_turns(self, episode: Episode) -> list[tuple[str, str]]:
        turns = [("user", f"Task: {episode.goal}\n{episode.opening}".strip())]
        for action, observation, thought in episode.steps:
            prefix = f"Thought: {thought}\n" if thought and self.style == "cot" else ""
            if thought and self.style == "react":
                turns.append(("assistant", f'Action: think("{thought}")'))
                turns.append(("user", "Observation: OK."))
            if action:
                turns.append(("assistant", f"{prefix}Action: {action}"))
                turns.append(("user", f"Observation: {observation}"))
        return turns

    def _request_actions(
        self, client: Client, benchmark: Benchmark, episode: Episode, sample: str
    ) -> list[tuple[str, str]]:
        """Returns each call's thought and action. Both are empty if the agent's text has none.

        On a context overflow, it drops the older steps, and then truncates long observations.
        """
        steps, limit = list(episode.steps), MAX_OBSERVATION_LENGTH
        while True:
            steps_sent = [
                s._replace(observation=truncate_text(s.observation, limit)) for s in steps
            ]
            opening = truncate_text(episode.opening, limit)
            messages = self.build_prompt(benchmark, Episode(episode.goal, steps_sent, opening))
            try:
                return parse_actions(
                    client.complete("executor", messages, sample, self.build_tools(benchmark))
                )
            except UnusableReplyError:
                return [("", "")]
            except ContextOverflowError:
                max_length = max(map(len, [opening, *(step.observation for step in steps_sent)]))
                if len(steps) > 2:
                    steps = steps[len(steps) // 2 :]
                elif max_length > MIN_OBSERVATION_LENGTH:
                    limit = max_length // 2
                else:
                    return [("", "")]


def format_actions(actions: Sequence[Action]) -> str:
    lines = (f"- {usage}: {text}" if text else f"- {usage}" for _, usage, text in actions)
    return "\n".join(["Actions:", *lines])


def format_principles(principles: Mapping[str, str]) -> str:
    """Returns the prompt's section of principles, or "" if no action has one."""
    lines = [f"- {name}: {text}" for name, text in principles.items() if text]
    return "\n".join(["Principles:", *lines]) if lines else ""


def truncate_text(text: str, limit: int) -> str:
    """Replaces the middle of `text` with an ellipsis, to leave at most `limit` characters."""
    half = max(limit - 7, 2) // 2
    return text if len(text) <= limit else f"{text[:half]} [...] {text[len(text) - half :]}"


def _get_schemas(benchmark: Benchmark) -> dict[str, Schema]:
    return {THINK.name: THINK_SCHEMA, **benchmark.schemas}


def _step_env(env: TextEnv, action: str, info: dict) -> tuple[str, tuple]:
    """Returns the action's canonical name and its transition. An invalid action is a no-op."""
    if (valid_actions := info.get("valid_actions")) is None:
        return action or MISSING_ACTION, env.step(action)
    canonical_names = {_normalize_action(name): name for name in valid_actions}
    key = _normalize_action(action)
    name = canonical_names.get(key) or canonical_names.get(re.sub(r"^(go|move) ", "", key))
    name = action if action in valid_actions else name  # +1 and -1 have the same key.
    if name is None:
        observation = f"That is no valid action. Choose from: {', '.join(valid_actions)}."
        return action or MISSING_ACTION, (
            observation,
            0.0,
            False,
            False,
            info | {"invalid_action": "It is none of the valid actions."},
        )
    return name, env.step(name)


def _refine_cause(action: str, cause: str) -> str:
    if action == MISSING_ACTION:
        return "The reply was empty or cut off, or the context was full. Try a higher max_tokens."
    if re.match(r'\W*[{<]|.*"(arguments|parameters)"', action):
        return "The model writes calls in a notation of its own. Try native_tools."
    return cause


def _normalize_action(action: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", action.casefold())) or action


def _format_observation(observation: str, info: dict, benchmark: Benchmark) -> str:
    """Appends the valid actions, if they differ from the benchmark's actions."""
    valid_actions = list(info.get("valid_actions", ()))
    if valid_actions and valid_actions != [action.usage for action in benchmark.actions]:
        return f"{observation}\nValid actions: {', '.join(valid_actions)}."
    return observation
