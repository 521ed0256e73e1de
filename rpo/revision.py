"""Reflection and optimisation: Eqs. 2 to 4 of PRAct."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from rpo import prompts
from rpo.agent import format_actions, format_principles, truncate_text
from rpo.benchmark import Action, Episode
from rpo.errors import ContextOverflowError, ServerFault, TruncatedReplyError
from rpo.llm.client import Client
from rpo.principles import Principles
from rpo.replies import parse_edits

MAX_INPUT_LENGTH, MIN_INPUT_LENGTH = 12_000, 500  # Characters of the sections of one request.

Sections = Mapping[str, str]  # Texts, by their titles.


@dataclasses.dataclass(frozen=True)
class Reviser:
    """Turns episodes into new principles.

    Attributes:
      client: it has a `reflector` and an `optimizer`.
      setting: the description of the environment.
      actions: the actions that have principles.
      method: `traj` or `batch`.
      rewards: whether the reflector sees them.
      plain: whether to rewrite all principles at once, from input of any length.
    """

    client: Client
    setting: str
    actions: Sequence[Action]
    method: str = "batch"
    rewards: bool = True
    plain: bool = False

    def revise(
        self, principles: Principles, episodes: Sequence[Episode], sample: str
    ) -> Principles:
        """Returns the revised `principles`, or raises `ServerFault` if no reply is usable."""
        reflections = self._map_successful(partial(self.reflect, principles), episodes, sample)
        propose_from_notes = partial(self.propose_edits, principles, "note")
        if self.method == "batch":  # Eq. 4.
            edits = propose_from_notes(reflections, sample)
        else:  # Eq. 3.
            proposals = self._map_successful(propose_from_notes, [[r] for r in reflections], sample)
            texts = ["\n".join(map(": ".join, p.items())) or "No change." for p in proposals]
            edits = self.propose_edits(principles, "proposal", texts, sample)
        return (dict.fromkeys(principles, "") if self.plain and edits else principles) | edits

    def reflect(self, principles: Principles, episode: Episode, sample: str) -> str:
        """Eq. 2."""

        def build_sections(episode: Episode) -> dict[str, str]:
            return {"An attempt": format_transcript(episode, self.rewards)}

        examples = [
            (build_sections(prompts.FAILED_EPISODE), prompts.FAILURE_REFLECTION),
            (build_sections(prompts.SOLVED_EPISODE), prompts.SUCCESS_REFLECTION),
        ]
        sections, request = build_sections(episode), prompts.REFLECTION_REQUEST
        return self.request_text("reflector", principles, sections, request, sample, examples)

    def propose_edits(
        self, principles: Principles, kind: str, texts: Sequence[str], sample: str
    ) -> Principles:
        """OPT: returns the edits that follow from `texts`, which are of one `kind`."""

        def build_sections(texts: Sequence[str]) -> dict[str, str]:
            return {f"{kind.title()} {number}": text for number, text in enumerate(texts, 1)}

        template = prompts.REWRITE_REQUEST if self.plain else prompts.EDIT_REQUEST
        request = f"{template.format(kind)} {prompts.FORMAT_INSTRUCTION}"
        examples = [(build_sections(prompts.EXAMPLE_REFLECTIONS), prompts.EXAMPLE_PRINCIPLES)]
        sections = build_sections(texts)
        reply = self.request_text("optimizer", principles, sections, request, sample, examples)
        edits = parse_edits(reply, [action.name for action in self.actions])
        if not edits and not re.search(r"(?i)\bno change", reply):
            raise ServerFault(f"The optimiser wrote no principle: {truncate_text(reply, 200)!r}")
        is_copy = edits and edits.items() <= principles.items() and not self.plain
        return self._optimize_remaining(principles, kind, texts, sample) if is_copy else edits

    def _optimize_remaining(
        self, principles: Principles, kind: str, texts: Sequence[str], sample: str
    ) -> Principles:
        """Requests principles for the actions without one: a small model copies existing ones."""
        remaining_actions = [action for action in self.actions if not principles.get(action.name)]
        texts = [text for text in texts if any(action.name in text for action in remaining_actions)]
        reviser = dataclasses.replace(self, actions=remaining_actions)
        try:
            return reviser.propose_edits({}, kind, texts, sample) if texts else {}
        except ServerFault:  # The first reply, which changed nothing, is used.
            return {}

    def request_text(
        self,
        role: str,
        principles: Mapping[str, str],
        sections: Sections,
        request: str,
        sample: str,
        examples: Sequence[tuple[Sections, str]] = (),
    ) -> str:
        """Returns the complete reply to `request`. `sections` are truncated to fit the context.

        `examples` are few-shot pairs of sections and the reply to the same request.
        """

        def build_message(context: Sequence[str], sections: Sections, limit: int) -> dict[str, str]:
            body = [f"{title}:\n{truncate_text(text, limit)}" for title, text in sections.items()]
            content = "\n\n".join(filter(None, [*context, *body, request]))
            return {"role": "user", "content": content}

        prefix = [{"role": "system", "content": "You coach an agent."}]
        example_context = [format_actions(prompts.EXAMPLE_ACTIONS)]
        for example_sections, answer in examples:
            prefix.append(build_message(example_context, example_sections, MAX_INPUT_LENGTH))
            prefix.append({"role": "assistant", "content": answer})
        context = self.setting, format_actions(self.actions), format_principles(principles)
        size = sum(map(len, sections.values()))
        limit = size if self.plain else min(size, MAX_INPUT_LENGTH)
        while True:
            max_length = limit // len(sections) if limit < size else size
            messages = [*prefix, build_message(context, sections, max_length)]
            try:
                reply = self.client.complete(role, messages, sample)
            except ContextOverflowError:
                if (limit := limit // 2) < MIN_INPUT_LENGTH:
                    raise
            else:
                if reply.truncated:
                    raise TruncatedReplyError(f"The {role}'s reply is truncated. Raise max_tokens.")
                return reply.text

    def _map_successful(self, function: Callable, items: Sequence, sample: str) -> list:
        """Applies `function` to `items`, and omits failures. Raises the first if all fail."""

        def apply_function(index: int) -> object:
            try:
                return function(items[index], f"{sample}/{index}")
            except ServerFault as fault:
                return fault

        results = self.client.map(apply_function, range(len(items)))
        faults = [result for result in results if isinstance(result, ServerFault)]
        if len(faults) == len(results):
            raise faults[0]
        return [result for result in results if not isinstance(result, ServerFault)]


def format_transcript(episode: Episode, rewards: bool) -> str:
    """Returns an episode as text, with its outcome only if `rewards` is true."""
    lines = [f"Task: {episode.goal}", episode.opening]
    for action, observation, thought in episode.steps:
        lines += [f"Thought: {thought}"] * bool(thought)
        lines += [f"Action: {action}", f"Observation: {observation}"] * bool(action)
    if rewards:
        result = "solved" if episode.success else "not solved"
        lines.append(f"The task was {result}. Reward: {episode.reward:g}")
    return "\n".join(filter(None, lines))
