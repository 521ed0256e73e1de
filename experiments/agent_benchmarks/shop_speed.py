"""Loads a shop of 10,000 products, and searches it.

python experiments/agent_benchmarks/shop_speed.py WEBSHOP_DIRECTORY
"""

import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import tyro

from envs_jax.common.files import read_text
from rpo.benchmarks.webshop.catalogue import read_catalogue


def main(data: Path, /, products: int = 10_000) -> None:
    """The products of `data` are repeated under new ASINs until there are `products`."""
    items = json.loads(read_text(next(data.glob("items_shuffle*")), 1000))
    copies = [
        items[index % len(items)] | {"asin": f"X{index}"} for index in range(len(items), products)
    ]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "items_shuffle.json").write_text(json.dumps(items + copies))
        shutil.copy(next(data.glob("items_ins_v2*")), directory)
        start_time = time.perf_counter()
        catalogue = read_catalogue(Path(directory))
    seconds = time.perf_counter() - start_time
    print(f"{len(catalogue.products):,} products: loaded in {seconds:.1f} s")
    latencies = []
    for text, _ in catalogue.sample_targets(400):
        start_time = time.perf_counter()
        catalogue.search(text)
        latencies.append(1000 * (time.perf_counter() - start_time))
    median, maximum = statistics.median(latencies), max(latencies)
    print(f"{len(latencies)} searches: median {median:.1f} ms, maximum {maximum:.1f} ms")


if __name__ == "__main__":
    tyro.cli(main)
