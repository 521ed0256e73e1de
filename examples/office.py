"""A benchmark about a fictional office: `rpo optimize examples/office.py:benchmark`."""

import rpo

NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivo", "June", "Kai"]
NAMES += ["Lena", "Max", "Nia", "Omar", "Pia", "Raj", "Sue", "Tom", "Uma", "Vic", "Wen", "Zoe"]
IDS = [100 + 37 * index for index in range(len(NAMES))]
STAFF: dict[int, dict] = {
    IDS[index]: {
        "name": name,
        "room": f"{'ABC'[index % 3]}{11 + 7 * index % 40}",
        "boss": IDS[(index + 5) % 20],
    }
    for index, name in enumerate(NAMES)
}


def search(name: str) -> list[int]:
    """Search the staff."""
    return [number for number, person in STAFF.items() if person["name"] == name]


def look_up(number: int) -> dict:
    """Read a record."""
    if number not in STAFF:
        raise ValueError(f"There is no record {number}.")
    return STAFF[number]


tasks = []
for person in list(STAFF.values())[:20]:
    name, boss = person["name"], STAFF[person["boss"]]
    tasks += [
        (f"Which room does {name} work in?", person["room"]),
        (f"What is the name of {name}'s boss?", boss["name"]),
        (f"Which room does {name}'s boss work in?", boss["room"]),
    ]

example = rpo.Episode(
    "Which room does Zoe work in?",
    [
        rpo.Step('search("Zoe")', "[914]", thought="I need Zoe's record."),
        rpo.Step("look_up(914)", '{"name": "Zoe", "room": "B45", "boss": 359}'),
        rpo.Step('finish("B45")', "Done."),
    ],
)
benchmark = rpo.with_tools([search, look_up], tasks, examples=[example], max_steps=6)
