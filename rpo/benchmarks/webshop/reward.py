"""WebShop's reward (Yao et al., 2022). Only its noun extraction is an approximation."""

import re
from collections.abc import Sequence

from rapidfuzz import fuzz, utils

from rpo.benchmarks.webshop.catalogue import CATEGORY_SEPARATOR, Product, PurchaseTarget

MATCH_THRESHOLD = 85
COLOR_PATTERN = re.compile(
    r"\b(beige|black|blue|bronze|brown|burgundy|charcoal|coral|cream|gold|gray|green|grey|ivory"
    r"|khaki|lavender|maroon|mint|navy|olive|orange|pink|purple|red|silver|tan|teal|turquoise"
    r"|white|yellow)\b"
)
STOP_WORDS = re.compile(r"an|and|as|at|by|for|from|in|of|on|or|the|to|with")


def compute_purchase_reward(
    target: PurchaseTarget, product: Product, options: Sequence[str]
) -> float:
    """type x (attributes + options + price) / (the target's attributes + its options + 1)."""
    text = " ".join([product.name, *product.bullets, product.full_description or ""]).lower()
    matches = [_match_any(name, product.attributes) or name in text for name in target.attributes]
    selected = list(map(_reduce_to_color, options))
    matches += [_match_any(_reduce_to_color(option), selected) for option in target.options]
    matches += [product.price <= target.max_price]
    return compute_type_score(target.product, product) * sum(matches) / len(matches)


def compute_type_score(expected: Product, actual: Product) -> float:
    """Scores whether `actual` is the right type of product: 0, 0.1, 0.5 or 1."""
    nouns = _extract_nouns(expected.name)
    overlap = len(nouns & _extract_nouns(actual.name)) / len(nouns) if nouns else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    expected_path, actual_path = (
        set(map(str.strip, product.product_category.split(CATEGORY_SEPARATOR)))
        for product in (expected, actual)
    )
    is_related = expected.query == actual.query or len(expected_path & actual_path) >= 2
    return 1.0 if overlap > 0.2 or is_related else 0.5


def _extract_nouns(title: str) -> set[str]:
    """Returns all words except stop words. The original uses spaCy's part-of-speech tags."""
    words = re.findall(r"\b[^\W\d_]{2,}\b", title.lower())
    return {word for word in words if not STOP_WORDS.fullmatch(word)}


def _match_any(text: str, others: Sequence[str]) -> bool:
    ratios = (
        fuzz.token_set_ratio(text, other, processor=utils.default_process) for other in others
    )
    return text in others or any(round(ratio) > MATCH_THRESHOLD for ratio in ratios)


def _reduce_to_color(option: str) -> str:
    return match[0] if (match := COLOR_PATTERN.search(option.lower())) else option
