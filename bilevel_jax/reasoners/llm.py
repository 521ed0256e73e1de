"""An LLM as the reasoner: it answers a question in a situation, or fills a table."""

import dataclasses
from collections.abc import Sequence

from bilevel_jax.config import MAX_THOUGHT_TOKENS
from bilevel_jax.models.tokenizer import Tokenizer
from bilevel_jax.reasoners.cleaning import clean_text
from bilevel_jax.reasoners.table import ThoughtTable
from envs_jax.common.terminal import print_message
from envs_jax.host.pool import HostEpisode
from rpo.errors import BudgetExceededError, ServerFault, UnusableReplyError
from rpo.llm.client import Client
from rpo.llm.progress import track_progress
from rpo.llm.responses import Reply

MAX_ATTEMPTS = 3  # For a reply that is truncated, or has no usable text.
ANSWER_INSTRUCTION = "Answer in one short sentence."
QUESTION_INSTRUCTION = (
    "Write the one short question that would help most in choosing the next action."
)


@dataclasses.dataclass(frozen=True)
class LlmReasoner:
    """Asks the `client`'s role `reasoner` about a `task`, for a policy with `tokenizer`."""

    client: Client
    task: str
    tokenizer: Tokenizer
    max_tokens: int = MAX_THOUGHT_TOKENS
    quiet: bool = False

    def complete(self, request: str, sample: str) -> Reply:
        system = f"You advise the player of a game. {self.task}"
        messages = [{"role": "system", "content": system}, {"role": "user", "content": request}]
        return self.client.complete("reasoner", messages, sample)

    def fill_table(self, table: ThoughtTable) -> ThoughtTable:
        """Returns a matched table with its missing thoughts, but for those that failed."""
        missing = table.find_missing_entries()
        thoughts, originals = (
            {situation: dict(row) for situation, row in cells.items()}
            for cells in (table.thoughts, table.originals)
        )

        def write_entry(entry: tuple[str, str | None]) -> None:
            situation, question = entry
            try:
                question = (
                    question or self._request_usable_text(f"{situation}\n{QUESTION_INSTRUCTION}")[0]
                )
                thought, original = self._answer(
                    situation, question, table.principles.get(question)
                )
            except (ServerFault, BudgetExceededError) as error:
                errors.append(str(error))
                return
            thoughts[situation][question] = thought
            if thought != " ".join(original.split()):
                originals.setdefault(situation, {})[question] = original

        errors: list[str] = []
        if not self.quiet:
            call_count = len(missing) * (1 if table.principles else 2)
            print_message(
                f"{len(missing):,} thoughts to write, in {call_count:,} calls if none fails.",
                stderr=True,
            )
        track_progress(self.client, "thoughts", write_entry, missing, self.quiet)
        if errors and not self.quiet:
            print_message(f"{len(errors)} thoughts are missing. {errors[-1]}", stderr=True)
        # In the table's order, and not in that of the replies.
        thoughts = {
            situation: {q: row[q] for q in table.principles or row if q in row}
            for situation, row in thoughts.items()
        }
        originals = {s: dict(sorted(originals[s].items())) for s in thoughts if originals.get(s)}
        return dataclasses.replace(table, thoughts=thoughts, originals=originals)

    def answer_episodes(self, requests: Sequence[tuple[HostEpisode, str]]) -> list[str]:
        """Returns the thought for each episode and question. A repeated request is sent once."""
        pairs = [
            (f"{e.latest.observation}\nValid actions: {', '.join(e.latest.actions)}.", question)
            for e, question in requests
        ]
        unique_pairs = list(dict.fromkeys(pairs))
        answers = self.client.map(lambda pair: self._answer(*pair)[0], unique_pairs)
        return list(map(dict(zip(unique_pairs, answers, strict=True)).__getitem__, pairs))

    def _answer(
        self, situation: str, question: str, principle: str | None = None
    ) -> tuple[str, str]:
        request = [
            situation,
            question,
            principle and f"Follow this principle: {principle}",
            ANSWER_INSTRUCTION,
        ]
        return self._request_usable_text("\n".join(filter(None, request)))

    def _request_usable_text(self, request: str) -> tuple[str, str]:
        for attempt in range(MAX_ATTEMPTS):
            suffix = " Use at most 15 words." * bool(attempt)
            try:
                reply = self.complete(request + suffix, str(attempt))
            except UnusableReplyError:
                continue
            text, extended = (
                clean_text(reply.text + more, self.tokenizer, self.max_tokens)
                for more in ("", " more")
            )
            # Small models often reach the token cap, which is harmless if the thought has ended.
            if text and (not reply.truncated or text == extended):
                return text, reply.text
        raise ServerFault("The replies were cut short, or had nothing usable. Raise max_tokens.")
