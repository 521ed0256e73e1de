"""WebShop's products and instructions, from its own files or generated."""

import functools
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
import tantivy

from envs_jax.common.errors import RpoError
from envs_jax.common.files import parse_json, read_text
from rpo.benchmarks.names import generate_names
from rpo.benchmarks.records import validate_records

MAX_MEGABYTES = 1000
MAX_HITS = 50
CATEGORY_SEPARATOR = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"
# The vocabulary of generated products.
CATEGORIES = {"Home": ("lamp", "kettle", "pillow"), "Clothing": ("jacket", "scarf", "vest")}
ATTRIBUTES = ["easy clean", "hand made", "light weight", "long lasting", "recycled"]
ATTRIBUTES += ["water resistant"]
OPTIONS = {"color": ["black", "blue", "green", "red", "white"]}
OPTIONS |= {"size": ["small", "medium", "large"]}


class _OptionValue(pydantic.BaseModel):
    value: str

    @property
    def label(self) -> str:
        return " ".join(self.value.replace("/", " | ").lower().split())


class Product(pydantic.BaseModel):
    """An entry of `items_shuffle*.json`, with its `attributes` from `items_ins_v2*.json`."""

    asin: str
    name: str
    full_description: str | None = ""
    small_description: list[str] | str | None = []
    pricing: str | None = pydantic.Field("", pattern=r"^\D*$|\$\s*\d")  # No bare number.
    query: str = ""
    product_category: str = ""
    customization_options: dict[str, list[_OptionValue] | None] | str | None = None
    attributes: list[str] = []

    @property
    def bullets(self) -> list[str]:
        bullets = self.small_description or []
        return [bullets] if isinstance(bullets, str) else bullets

    @functools.cached_property
    def options(self) -> dict[str, list[str]]:
        options = self.customization_options if isinstance(self.customization_options, dict) else {}
        return {
            name.lower(): [item.label for item in items] for name, items in options.items() if items
        }

    @functools.cached_property
    def price(self) -> float:
        """In dollars. A range is sampled, with the ASIN as the seed."""
        amounts = re.findall(r"\$\s*(\d[\d,]*(?:\.\d+)?)", self.pricing or "")[:2] or ["100"]
        low, high = (float(amount.replace(",", "")) for amount in (amounts[0], amounts[-1]))
        return round(random.Random(self.asin).uniform(low, high), 2)


class ProductRequirements(pydantic.BaseModel):
    """An instruction for one product. Without `instruction_options`, the options are sampled."""

    asin: str
    instruction: str
    instruction_attributes: list[str]
    instruction_options: list[str] | None = None


class PurchaseTarget(NamedTuple):
    """The part of a task that no model sees: the intended `product` and its requirements."""

    product: Product
    attributes: Sequence[str]
    options: Sequence[str]
    max_price: float


class Catalogue:
    """Products by ASIN, a BM25 index, and `sources` of instructions in order of priority."""

    def __init__(
        self, products: Sequence[Product], *sources: Sequence[ProductRequirements]
    ) -> None:
        self.products = {product.asin: product for product in products}
        self._sources = [
            [item for item in source if item.asin in self.products and item.instruction_attributes]
            for source in sources
        ]
        builder = tantivy.SchemaBuilder()
        builder.add_text_field("asin", stored=True, tokenizer_name="raw")
        builder.add_text_field("text", tokenizer_name="en_stem", index_option="freq")
        self._index = tantivy.Index(builder.build())
        writer = self._index.writer(num_threads=1)  # More would rank ties differently each time.
        for asin, product in self.products.items():
            values = [value for values in product.options.values() for value in values]
            texts = [product.name, product.full_description or "", *product.bullets[:1], *values]
            writer.add_document(tantivy.Document(asin=asin, text=" ".join(texts)))
        writer.commit()
        writer.wait_merging_threads()
        self._index.reload()

    def search(self, query: str) -> list[Product]:
        # Only words reach the query parser, and in lower case none is an operator.
        words = " ".join(re.findall(r"[^\W_]+", query.lower()))
        parsed_query, _ = self._index.parse_query_lenient(words, ["text"])
        searcher = self._index.searcher()
        hits = searcher.search(parsed_query, MAX_HITS).hits if words else []
        return [self.products[searcher.doc(address)["asin"][0]] for _, address in hits]

    def sample_targets(self, count: int, seed: int = 0) -> list[tuple[str, PurchaseTarget]]:
        """Returns up to `count` goals, each for a different product, so that splits share none."""
        rng, by_asin, targets = random.Random(seed), dict[str, ProductRequirements](), []
        for source in self._sources:  # A later source only fills up to `count`.
            shuffled = rng.sample(source, len(source)) if len(by_asin) < count else []
            by_asin |= {item.asin: item for item in shuffled if item.asin not in by_asin}
        for asin, requirements in list(by_asin.items())[:count]:
            product, text = self.products[asin], requirements.instruction.rstrip(". ")
            if (options := requirements.instruction_options) is None:
                sampled = {name: rng.choice(values) for name, values in product.options.items()}
                text += " with " * bool(sampled) + ", and ".join(map(": ".join, sampled.items()))
                options = list(sampled.values())
            limit = 10 * (product.price // 10 + rng.randint(2, 4))
            target = PurchaseTarget(product, requirements.instruction_attributes, options, limit)
            targets.append((f"{text}, and price lower than {limit:.2f} dollars", target))
        return targets


def read_catalogue(directory: Path) -> Catalogue:
    """Reads WebShop's files. Human instructions have priority over synthetic ones."""
    items_path, items = _read_json(directory, "items_shuffle*")
    annotations_path, annotations = _read_json(directory, "items_ins_v2*")
    try:
        rows = [
            (f"product {number}", item | annotations.get(item.get("asin"), {}))
            for number, item in enumerate(items, 1)
        ]
        sources = {annotations_path: [row for row in rows if "instruction" in row[1]]}
        if any(directory.glob("items_human_ins.json*")):
            human_path, human = _read_json(directory, "items_human_ins")
            human_rows = [(asin, row | {"asin": asin}) for asin in human for row in human[asin]]
            sources = {human_path: human_rows} | sources
    except (TypeError, AttributeError) as error:
        raise RpoError(f"The files in {directory} are not in WebShop's format: {error}.") from error
    validate = functools.partial(validate_records, record_type=ProductRequirements)
    requirements = (validate(path, rows=source) for path, source in sources.items() if source)
    catalogue = Catalogue(validate_records(items_path, Product, rows), *requirements)
    if not catalogue.sample_targets(1):
        raise RpoError(f"No product in {directory} has an instruction.")
    return catalogue


def _read_json(directory: Path, stem: str) -> tuple[Path, Any]:
    paths = [*directory.glob(f"{stem}.json"), *directory.glob(f"{stem}.json.gz")]
    if len(paths) != 1:
        raise RpoError(f"{directory} must hold one {stem}.json, but has {len(paths)}.")
    text = read_text(paths[0], MAX_MEGABYTES)
    try:
        return paths[0], parse_json(text)
    except ValueError as error:
        raise RpoError(f"{paths[0]} is not JSON: {error}.") from error


def generate_catalogue(seed: int, count: int = 400) -> Catalogue:
    rng, products, requirements = random.Random(seed), [], []
    for index, brand in enumerate(generate_names(rng, count, word_count=2)):
        category = rng.choice(CATEGORIES[department := rng.choice(list(CATEGORIES))])
        attributes, asin = rng.sample(ATTRIBUTES, 3), f"B{seed}{index:08}"
        names = rng.sample(list(OPTIONS), rng.randrange(3))
        product = Product(
            asin=asin,
            name=f"{brand} {attributes[0]} {category}",
            full_description=f"This {category} is {attributes[1]}.",
            small_description=[attributes[2].capitalize()],
            pricing=f"${rng.uniform(5, 150):.2f}",
            query=category,
            product_category=f"{department} {CATEGORY_SEPARATOR} {category}",
            customization_options={
                name: [_OptionValue(value=value) for value in rng.sample(OPTIONS[name], 2)]
                for name in names
            },
            attributes=attributes,
        )
        required = rng.sample(attributes, rng.randint(1, 2))
        text = rng.choice(("Find me a {} {}", "I need a {1} that is {0}", "Buy a {1}, {0}"))
        text = text.format(" and ".join(required), category)
        products.append(product)
        requirements.append(
            ProductRequirements(asin=asin, instruction=text, instruction_attributes=required)
        )
    return Catalogue(products, requirements)
