"""WebShop (Yao et al., 2022), in process. A session has no access to the task's target."""

from pathlib import Path
from typing import Any

from envs_jax.common.errors import RpoError
from rpo.benchmark import Benchmark, Episode, Step, Task
from rpo.benchmarks.webshop.catalogue import (
    MAX_HITS,
    Catalogue,
    Product,
    PurchaseTarget,
    generate_catalogue,
    read_catalogue,
)
from rpo.benchmarks.webshop.reward import compute_purchase_reward
from rpo.tools import Done, format_call, format_result, with_tools

HOME, NEXT, BACK, BUY = "Back to Search", "Next >", "< Prev", "Buy Now"
PRINCIPLES = {
    "search": "Search for the kind of product and its attributes, without the price. Search again, "
    "in other words, only if no result fits.",
    "click": "Open the result that fits the task and its price. On its page click each option that "
    "the task names, once, and then Buy Now.",
}


class ShopSession:
    """The state of one episode: the search results, the open product and its selected options."""

    def __init__(self, catalogue: Catalogue, page_size: int) -> None:
        self._catalogue, self._page_size = catalogue, page_size
        self.hits: list[Product] | None = None
        self._product: Product | None = None
        self._offset, self._selected_options = 0, dict[str, str]()

    def search(self, query: str) -> str:
        """Search the shop."""
        self.hits, self._offset, self._product = self._catalogue.search(query), 0, None
        return self._render_page()

    def click(self, button: str) -> str | Done:
        """Click something that the page shows in [brackets]."""
        buttons = self._get_buttons()
        labels = {label.casefold(): label for label in buttons}
        key = " ".join(button.split()).casefold()
        if (label := labels.get(key) or labels.get(key.strip("[]"))) is None:
            listing = ", ".join(f"[{label}]" for label in buttons) or "nothing; search first"
            raise ValueError(f"There is no button {button!r}. The page has {listing}.")
        if label == HOME:
            self.hits = self._product = None
        elif self._product is None and label in (NEXT, BACK):
            self._offset += self._page_size if label == NEXT else -self._page_size
        elif self._product is None:
            self._product, self._selected_options = self._catalogue.products[label], {}
        else:
            return self._click_on_product(self._product, label)
        return self._render_page()

    def _click_on_product(self, product: Product, label: str) -> str | Done:
        if label == BUY:
            return Done((product, list(self._selected_options.values())))
        if label in ("Description", "Features"):
            features = "\n".join(product.bullets)
            text = product.full_description if label == "Description" else features
            return text or "There is none."
        if label == BACK:
            self._product = None
            return self._render_page()
        # A value that two options share goes to the first that doesn't have it yet.
        names = [name for name, values in product.options.items() if label in values]
        name = next((name for name in names if self._selected_options.get(name) != label), names[0])
        self._selected_options[name] = label
        return f"You have chosen {name}: {label}."

    def _list_page_hits(self) -> list[Product]:
        return (self.hits or [])[self._offset : self._offset + self._page_size]

    def _get_links(self) -> list[str]:
        if self._product:
            return [HOME, BACK, "Description", "Features", BUY]
        if self.hits is None:
            return []
        has_next_page = self._offset + self._page_size < len(self.hits)
        return [HOME, *[BACK] * bool(self._offset), *[NEXT] * has_next_page]

    def _get_buttons(self) -> list[str]:
        if self._product:
            labels = [value for values in self._product.options.values() for value in values]
        else:
            labels = [product.asin for product in self._list_page_hits()]
        return labels + self._get_links()

    def _render_page(self) -> str:
        if self.hits is None:
            return "You can search."
        if product := self._product:
            lines = [product.name, f"Price: ${product.price:.2f}"]
            lines += [f"{name}: [{'] ['.join(values)}]" for name, values in product.options.items()]
        else:
            lines = [f"Page {self._offset // self._page_size + 1} of {len(self.hits)} results"]
            lines += [f"[{hit.asin}] {hit.name} ${hit.price:.2f}" for hit in self._list_page_hits()]
        return "\n".join([*lines, " ".join(f"[{label}]" for label in self._get_links())])


def benchmark(data: Path | None = None, tasks: int = 250, page_size: int = 10) -> Benchmark:
    """Builds up to `tasks` tasks from the directory `data`, or else from generated products."""
    if tasks < 1 or not 1 <= page_size <= MAX_HITS:
        raise RpoError(f"tasks must be at least 1, and page_size from 1 to {MAX_HITS}.")
    catalogue = read_catalogue(data) if data else generate_catalogue(0)

    def build_tools(task: Task) -> list[Any]:
        session = ShopSession(catalogue, page_size)
        return [session.search, session.click]

    def compute_reward(task: Task, purchase: Any, results: list[Any]) -> float:
        return compute_purchase_reward(task.answer, *purchase) if purchase else 0.0

    # The example has its own catalogue, so that it leaks no task's target.
    example_catalogue = generate_catalogue(1, count=30)
    candidates = example_catalogue.sample_targets(30)
    text, example = next(pair for pair in candidates if len(pair[1].options) == 1)
    query = f"{' '.join(example.attributes)} {example.product.query}"
    first, *rest = solve_task(example_catalogue, example, query, min(page_size, 3))
    thought = "I will search, open a product that fits, choose its option and buy it."
    return with_tools(
        build_tools,
        [Task(text, target) for text, target in catalogue.sample_targets(tasks)],
        compute_reward,
        ending=None,
        name=f"webshop ({'local' if data else 'generated'})",
        instructions="Buy what the task asks for in a web shop, one action at a time.",
        examples=[Episode(text, [first._replace(thought=thought), *rest])],
        principles=PRINCIPLES,
        max_steps=15,
    )


def solve_task(
    catalogue: Catalogue, target: PurchaseTarget, query: str, page_size: int
) -> list[Step]:
    """The reference solution: searches, pages to the target product, and buys it."""
    session = ShopSession(catalogue, page_size)
    steps = [Step(format_call("search", query), session.search(query))]
    page_index = (session.hits or []).index(target.product) // page_size
    for button in (*[NEXT] * page_index, target.product.asin, *target.options, BUY):
        steps.append(Step(format_call("click", button), format_result(session.click(button))))
    return steps
