"""The text that each policy reads. Both collectors, `export` and `load_agent` arrange it here."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

NO_THOUGHT_CHOICE = "No question."
PAST_ACTION = "You chose {action}."


class PromptTemplate(NamedTuple):
    """`<prefix> <observations> <thought> <suffix>`, with spaces between.

    Attributes:
      observation_count: how many of the latest observations are read.
      suffix: the phrases that end the input.
      candidates: what the policy chooses from, or None for each step's valid actions.
      prefix: the text that begins the input.
      action_count: how many of the latest actions are read, each after its observation.
    """

    observation_count: int
    suffix: tuple[str, ...]
    candidates: tuple[str, ...] | None
    prefix: str = ""
    action_count: int = 0

    def arrange[Part](
        self, observations: Sequence[Part], actions: Sequence[Part], thought: Part | None
    ) -> list[Part]:
        """Orders what is between prefix and suffix. The parts may be strings or rows of tokens."""
        *earlier, current = observations[-self.observation_count :]
        if self.action_count:
            pairs = zip(earlier, actions[len(actions) - len(earlier) :], strict=True)
            earlier = list(itertools.chain(*pairs))
        return [*earlier, current, *([] if thought is None else [thought])]

    def format_text(
        self, observations: Sequence[str], thought: str | None, actions: Sequence[str] = ()
    ) -> str:
        parts = self.arrange(observations, list(map(format_past_action, actions)), thought)
        return " ".join(filter(None, [self.prefix, *parts, *self.suffix]))


def format_past_action(action: str) -> str:
    return PAST_ACTION.format(action=action)


def build_action_template(
    action_request: str, actions: Sequence[str] | None, task: str = "", history: int = 0
) -> PromptTemplate:
    """Returns `<task> <history> <observation> <thought> <action request>`, for the actions."""
    candidates = None if actions is None else tuple(actions)
    return PromptTemplate(history + 1, (action_request,), candidates, task, history)


def build_question_template(
    questions: Sequence[str], history: int, offers_no_thought: bool = False
) -> PromptTemplate:
    """Returns `<observations> 1 <question> 2 <question> ...`, whose candidates are the numbers."""
    choices = [*questions, *[NO_THOUGHT_CHOICE] * offers_no_thought]
    numbers = tuple(str(number) for number in range(1, len(choices) + 1))
    suffix = tuple(text for pair in zip(numbers, choices, strict=True) for text in pair)
    return PromptTemplate(history + 1, suffix, numbers)
