import json

import pytest

import rpo
from rpo.benchmarks.webshop import solve_task
from rpo.benchmarks.webshop.catalogue import (
    Product,
    PurchaseTarget,
    generate_catalogue,
    read_catalogue,
)
from rpo.benchmarks.webshop.reward import compute_purchase_reward, compute_type_score

WORDS = [a + b for a in "bcd" for b in "bcdfghjk"]


def build_product(name="steel kettle", **fields):
    return Product(**{"asin": "A", "name": name, "pricing": "$20", "query": name} | fields)


@pytest.mark.parametrize("use_real_data", [False, True])
def test_reference_solution_scores_1_and_no_purchase_0(use_real_data, find_real_data, run_actions):
    data = find_real_data("webshop") if use_real_data else None
    catalogue = read_catalogue(data) if use_real_data else generate_catalogue(0)
    benchmark = rpo.load("webshop", data=data, tasks=1000)
    assert len(benchmark.tasks) == (415 if use_real_data else 400)
    for task in benchmark.tasks:
        steps = solve_task(catalogue, task.answer, task.answer.product.name, 10)
        observations, reward = run_actions(benchmark, task, *(step.action for step in steps))
        assert (observations[-1], reward) == ("Done.", 1)
    assert run_actions(benchmark, task, *["search[]"] * 15)[1] == 0


@pytest.mark.parametrize(
    ("shared_count", "word_count", "fields", "expected"),
    [
        (0, 10, {"query": "q"}, 0),
        (1, 11, {"query": "q"}, 0.1),
        (1, 10, {}, 0.5),
        (2, 10, {"product_category": "Home \u203a Beds"}, 0.5),
        (2, 10, {"product_category": "Home \u203a Kitchen \u203a Pans"}, 1),
        (2, 10, {"query": "q"}, 1),
        (3, 10, {}, 1),
    ],
)
def test_type_score_branches(shared_count, word_count, fields, expected):
    target = build_product(
        " ".join(WORDS[:word_count]), query="q", product_category="Home \u203a Kitchen"
    )
    purchase = build_product(" ".join([*WORDS[:shared_count], "for the 12 things"]), **fields)
    assert compute_type_score(target, purchase) == expected


@pytest.mark.parametrize(
    ("fields", "options", "fifths"),
    [
        ({}, [], 1),  # The price alone.
        ({"pricing": "$30.00"}, [], 1),
        ({"pricing": "$1,030.00"}, [], 0),
        ({"pricing": ""}, [], 0),  # It then costs 100.
        ({"attributes": ["Free, BPA"]}, [], 2),
        ({"attributes": ["free range"]}, [], 1),
        ({"small_description": "It is BPA free.", "full_description": "Easy clean!"}, [], 3),
        ({}, ["dark red 2", "2 litre"], 3),
        ({}, ["bright blue", "3 gallon"], 1),
        ({"name": "steel easy clean bpa free kettle"}, ["red", "2 litre"], 5),
        ({"name": "easy clean bpa free mug"}, ["red", "2 litre"], 0),
    ],
)
def test_purchase_reward_values(fields, options, fifths):
    target = PurchaseTarget(
        build_product(), ["bpa free", "easy clean"], ["bright red", "2 litre"], max_price=30
    )
    assert compute_purchase_reward(target, build_product(**fields), options) == fifths / 5


@pytest.fixture
def data_directory(tmp_path):
    sizes = {"Size": [{"value": "S/M"}, {"value": "L"}], "Style": None}
    items = [
        {
            "asin": f"B{n}",
            "name": f"Wool hats {n}",
            "pricing": "$5 - $9",
            "customization_options": sizes,
        }
        for n in range(4)
    ]
    instruction = {
        "instruction": "i want a hat.",
        "instruction_attributes": ["wool"],
        "instruction_options": ["s | m"],
    }
    files = {
        "shuffle": items,
        "ins_v2": {"B3": {"attributes": ["wool"]}},
        "human_ins": {"B3": [instruction]},
    }
    for name, values in files.items():
        text = json.dumps(values, indent=1).replace("\n", "\r\n")
        (tmp_path / f"items_{name}.json").write_bytes(text.encode("utf-8-sig"))
    return tmp_path


def test_page_navigation(data_directory, run_actions):
    benchmark = rpo.load("webshop", data=data_directory, page_size=3)
    (task,) = benchmark.tasks
    assert task.goal.startswith("i want a hat, and price lower than")
    clicks = ["B3", "next >", "[b3]", "L", "< Prev", "B3", "Features", "S | M", "Buy Now"]
    actions = ['search[hat: -"wool* AND (]', *(f"click[{button}]" for button in clicks)]
    observations, reward = run_actions(benchmark, task, *actions)
    assert observations[0].startswith("Page 1 of 4 results\n[B0] Wool hats 0 $")
    assert observations[1].startswith("Error: There is no button 'B3'")
    assert observations[2] == observations[5] and observations[2].endswith(
        "[Back to Search] [< Prev]"
    )
    assert "size: [s | m] [l]" in observations[3] and reward == 1
    assert run_actions(benchmark, task, *actions[:5], actions[-1])[1] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("task_count", "synthetic_count"), [(1, 0), (3, 2), (250, 3)])
def test_synthetic_instructions_supplement_human_ones(data_directory, task_count, synthetic_count):
    synthetic = {"instruction": "Find me a hat", "instruction_attributes": ["wool"]}
    annotations = {f"B{index}": synthetic for index in range(4)}
    (data_directory / "items_ins_v2.json").write_text(json.dumps(annotations))
    tasks = rpo.load("webshop", data=data_directory, tasks=task_count).tasks
    assert [task.goal.split()[0] for task in tasks] == ["i"] + ["Find"] * synthetic_count
    assert len({task.answer.product.asin for task in tasks}) == len(tasks)


def test_invalid_data_error_names_the_cause(data_directory):
    for text, message in (
        ('[{"asin": "B3"}]', "product 1, name"),
        ('[{"asin": "B3", "name": "Hat", "pricing": "12.50"}]', "product 1, pricing"),
        ("[1]", "format"),
        ("[", "not JSON"),
        ("[" * 100_000, "nested more than 100"),
    ):
        (data_directory / "items_shuffle.json").write_text(text)
        with pytest.raises(rpo.RpoError, match=message):
            rpo.load("webshop", data=data_directory)
    with pytest.raises(rpo.RpoError, match="must hold one items_shuffle"):
        rpo.load("webshop", data=data_directory / "none")
