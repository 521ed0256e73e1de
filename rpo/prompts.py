"""The prompts of the reflector and the optimiser, with their few-shot examples.

A small model needs the examples. It also needs a count of principles: asked for any number, it
restates the description of every action, or repeats itself up to the token cap.
"""

from rpo.benchmark import Action, Episode, Step

REFLECTION_REQUEST = (
    "Review the attempt in two lines.\n"
    "Cause: the first step that went wrong, or else what made it work. "
    "Check where each argument came from.\n"
    "Rule: for such a task, which actions to use, in which order."
)
EDIT_REQUEST = (
    "Write the three most useful principles that follow from these {}s, each for another action."
)
REWRITE_REQUEST = "Write the principles of all actions that follow from these {}s."
FORMAT_INSTRUCTION = (
    "Leave out names or values from a task. Number them, in the form `1. action: principle`."
)

EXAMPLE_ACTIONS = (
    Action("find", "find(name: str)", "Give a customer's number."),
    Action("orders", "orders(customer: int)", "List a customer's orders."),
    Action("address", "address(customer: int)", "Give a customer's address."),
    Action("finish", "finish(answer)", "Give the answer."),
)
FAILED_EPISODE = Episode(
    "Where does Ann live?",
    [Step("address(12)", "Elm Road"), Step('finish("Elm Road")', "Done.")],
    reward=0.0,
    success=False,
)
SOLVED_EPISODE = Episode(
    "What did Bo buy?",
    [Step('find("Bo")', "7"), Step("orders(7)", '["lamp"]'), Step('finish("lamp")', "Done.")],
    reward=1.0,
    success=True,
)
_STEPS = "first use find with the name, and then {} with the number that it gave."
_ADDRESS_RULE = f"If the task asks where someone lives, {_STEPS.format('address')}"
_ORDERS_RULE = f"If the task asks what someone bought, {_STEPS.format('orders')}"
FAILURE_REFLECTION = (
    "Cause: The argument 12 came neither from the task nor from an observation.\n"
    f"Rule: {_ADDRESS_RULE}"
)
SUCCESS_REFLECTION = (
    f"Cause: It took the name from the task, and the number from find.\nRule: {_ORDERS_RULE}"
)
EXAMPLE_REFLECTIONS = (
    FAILURE_REFLECTION,
    "Cause: It never looked the customer up.\n"
    "Rule: If the task asks for a street, use find and then address.",
    "Cause: It gave up.\nRule: If the task is hard, first use orders, and then orders.",
    SUCCESS_REFLECTION,
)
EXAMPLE_PRINCIPLES = (
    "1. find: Use it first whenever the task names a customer. Never guess a number.\n"
    f"2. address: {_ADDRESS_RULE}\n3. orders: {_ORDERS_RULE}"
)
