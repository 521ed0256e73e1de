import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bilevel_jax import ComputeConfig
from bilevel_jax.execution import deduplication
from bilevel_jax.execution.chunking import ChunkPlan, LengthBucket
from bilevel_jax.execution.executors import Executor


@pytest.fixture(params=["deduplicating", "colliding hashes", "dense"])
def mode(request, monkeypatch):
    if request.param == "colliding hashes":
        monkeypatch.setattr(deduplication, "hash_rows", lambda x, _: jnp.zeros(len(x), jnp.uint32))
    return request.param


@pytest.fixture
def executor(mode):
    return Executor(ComputeConfig(executor="dense" if mode == "dense" else "deduplicating"))


def build_batch(seed, size=40):
    generator = np.random.default_rng(seed)
    return {
        "integers": generator.integers(-1, 2, (size, 2)).astype(np.int32),
        "flag": generator.random(size) < 0.5,
        "float": generator.choice([0.25, 0.5], size).astype(np.float32),
    }


def encode_rows(inputs):
    """Returns a different number for each different row."""
    return inputs["integers"] @ np.array([100, 10]) + inputs["flag"] + inputs["float"]


def test_groups_are_exactly_the_unique_active_rows():
    find_groups = jax.jit(deduplication.find_groups)
    for seed in range(20):
        rows = np.asarray(deduplication.flatten_rows(build_batch(seed)))
        active_mask = np.random.default_rng(seed).random(len(rows)) < seed / 19
        groups = jax.device_get(find_groups(rows, active_mask))
        assert groups.total == len(np.unique(rows[active_mask], axis=0))
        first_rows = groups.order[groups.starts[groups.group_indices[active_mask]]]
        np.testing.assert_array_equal(rows[first_rows], rows[active_mask])


def test_apply_equals_the_plain_map_and_caches(executor, mode):
    @jax.jit
    def apply(inputs, cache, offset):
        return executor.apply(
            lambda x: encode_rows(x) + offset, inputs, jnp.ones(40, bool), cache, 3
        )

    cache = executor.init_cache(build_batch(0), jnp.zeros(1), 2**14)
    for seed in range(4):
        outputs, cache, _ = apply(build_batch(seed), cache, 0.0)
        np.testing.assert_array_equal(outputs, encode_rows(build_batch(seed)))
    if mode != "colliding hashes":  # A row that is computed again has the offset.
        expected = encode_rows(build_batch(1)) + 7 * (mode == "dense")
        np.testing.assert_array_equal(apply(build_batch(1), cache, 7.0)[0], expected)


def test_large_chunks_come_first_and_small_ones_take_the_rest():
    executor = Executor(ComputeConfig(executor="dense", forward_divisors=(1, 4)))

    @jax.jit
    def get_chunk_sizes(count):
        rows = jnp.arange(40)
        return executor.apply(lambda x: jnp.full(len(x), len(x)), rows, rows < count, None, 8)[0]

    for count, large_count in [(1, 0), (5, 0), (6, 6), (19, 16), (23, 23)]:
        expected = [8] * large_count + [2] * (count - large_count)
        assert get_chunk_sizes(count).tolist()[:count] == expected


def test_the_function_gets_each_unique_row_once():
    computed = []

    def record_rows(inputs):
        jax.debug.callback(lambda values: computed.extend(values.tolist()), encode_rows(inputs))
        return encode_rows(inputs)

    apply = jax.jit(lambda inputs, mask: Executor().apply(record_rows, inputs, mask, None, 1))
    inputs = build_batch(0, 500)
    *_, computed_mask = jax.block_until_ready(apply(inputs, np.ones(500, bool)))
    assert sorted(computed) == np.unique(encode_rows(inputs)).tolist()
    assert sorted(encode_rows(inputs)[np.asarray(computed_mask)]) == sorted(computed)
    computed.clear()
    jax.block_until_ready(apply(inputs, np.zeros(500, bool)))
    assert not computed


@pytest.mark.parametrize(("size", "chunk_size"), [(1, 4), (40, 7), (3000, 16)])
def test_the_gradient_equals_the_plain_one(executor, size, chunk_size):
    inputs, targets = build_batch(1, size), np.random.default_rng(2).normal(size=size)

    def predict(weight, inputs):
        return jnp.sin(weight * encode_rows(inputs))

    def compute_loss(output, target):
        return {"loss": (output - target) ** 2}

    metrics, gradient = jax.jit(
        lambda *arguments: executor.compute_gradient(predict, compute_loss, *arguments, chunk_size)
    )(np.float32(0.01), inputs, targets)
    codes = encode_rows(inputs)
    errors = np.sin(0.01 * codes) - targets
    expected = np.mean(errors**2), np.mean(2 * errors * np.cos(0.01 * codes) * codes)
    np.testing.assert_allclose([metrics["loss"], gradient], expected, rtol=1e-4)


@pytest.mark.parametrize("is_rarely_full_width", [False, True])
def test_length_buckets_narrow_chunks_and_change_no_result(executor, is_rarely_full_width):
    def build_plan(rows):
        def build_bucket(size, width):
            return LengthBucket(size, ~rows[:, width:].any(axis=1), lambda x: x[:, :width])

        return ChunkPlan(3, (build_bucket(5, 2), build_bucket(4, 4)), is_rarely_full_width)

    @jax.jit
    def compute(rows, mask):
        def apply(x):
            return x.sum(axis=1), jnp.full(len(x), x.shape[1])

        def compute_loss(output, weight):
            return {"loss": weight * output**2}

        outputs = executor.apply(apply, rows, mask, None, build_plan(rows))[0]
        arguments = 1.0, rows, jnp.arange(40.0), build_plan(rows), mask
        return outputs, executor.compute_gradient(
            lambda p, x: p * x.sum(1), compute_loss, *arguments
        )

    for seed in range(8):
        generator = np.random.default_rng(seed)
        lengths, mask = generator.integers(1, 7, 40), generator.random(40) < 0.3 + seed / 10
        rows = generator.random((40, 6), np.float32) * (np.arange(6) < lengths[:, None])
        (sums, widths), (_, gradient) = compute(rows, mask)
        np.testing.assert_allclose(sums[mask], rows.sum(1)[mask], rtol=1e-5)
        expected = np.mean(mask * 2 * np.arange(40) * rows.sum(1) ** 2)
        assert gradient == pytest.approx(expected, rel=1e-5)
        short_count = np.sum(mask & (lengths <= 2))
        expected_count = min(short_count, (short_count + is_rarely_full_width) // 5 * 5)
        assert np.sum(mask & (widths == 2)) == expected_count
        assert np.sum(mask & (widths < 6)) > np.sum(mask & (lengths <= 4)) - 4
