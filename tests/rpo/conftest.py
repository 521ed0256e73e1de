import re

import pytest

import rpo


def double(number: int) -> int:
    """Doubles a number."""
    return 2 * number


@pytest.fixture
def doubling():
    return rpo.with_tools([double], [(f"Double {n}.", 2 * n) for n in range(1, 21)], max_steps=4)


@pytest.fixture
def build_model():
    """Builds a scripted model for `doubling`. It guesses, unless a principle or a note says TRUST.

    As the optimiser it returns its `edits` in order, and then repeats the last.
    """

    def build_script(*edits):
        pending_edits = list(edits or ["finish: TRUST the tool."])

        def script(request):
            system, *turns = (message["content"] for message in request["messages"])
            if "Review the attempt" in turns[-1]:
                return f"On {re.search(r'Double [0-9]+', turns[-1])[0]} it guessed."
            if system.startswith("You coach"):
                return pending_edits.pop(0) if len(pending_edits) > 1 else pending_edits[0]
            if "Task: " in turns[-1]:
                return f"Action: double({re.findall('[0-9]+', turns[-1])[-1]})"
            uses_result = "TRUST" in system and "GUESS" not in system
            return f"Action: finish({turns[-1].split()[-1] if uses_result else 0})"

        return script

    return build_script
