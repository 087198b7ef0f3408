import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from mgpu.data import order as ordering
from mgpu.data.order import scramble, steps_per_epoch, training_batches
from mgpu.engine.feed import Feed
from mgpu.engine.layout import Layout
from mgpu.engine.padding import MOST_SHAPES, padded_lengths
from mgpu.engine.split import Splitter, bucket, chunk_size
from mgpu.frontends.recipe.rate import learning_rate
from mgpu.frontends.recipe.validation import ValidationFeed
from mgpu.recipe.settings import Train


def examples(count, window, order="shuffled"):
    return SimpleNamespace(
        lengths=np.random.default_rng(0).integers(1, 52, (count, 2)), sort_window=window, order=order
    )


def take(batches, count):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("window", [1, 3, 20])
def test_each_epoch_has_every_example_once_in_a_new_order(window):
    batches = take(training_batches(examples(103, window), 10, seed=1, done=0), 22)
    first, second = (list(itertools.chain(*epoch)) for epoch in (batches[:11], batches[11:]))
    assert sorted(first) == sorted(second) == list(range(103))
    assert set(batches[0]) != set(batches[11]) or window == 20
    assert first != second


def test_a_window_is_served_longest_first():
    data = examples(100, 20)
    longest = [data.lengths[batch].max() for batch in take(training_batches(data, 10, seed=1, done=0), 10)]
    assert longest == sorted(longest, reverse=True)


@pytest.mark.parametrize("done", [1, 3, 7, 11, 25])
@pytest.mark.parametrize("order", ["shuffled", "shortest first", "streams"])
def test_resuming_continues_the_same_order(done, order):
    data = examples(103, 3, order)
    assert (
        take(training_batches(data, 10, 5, done), 15)
        == take(training_batches(data, 10, 5, 0), done + 15)[done:]
    )


@pytest.mark.parametrize("count", [3, 10, 11, 100, 103])
def test_each_row_of_a_stream_reads_its_own_stretch(count):
    batches = take(training_batches(examples(count, 1, "streams"), 10, 1, 0), -(-count // 10))
    rows = itertools.zip_longest(*batches)
    assert [index for row in rows for index in row if index is not None] == list(range(count))


def test_shortest_first_has_every_example_once():
    data = examples(103, 1, "shortest first")
    epoch = np.concatenate(take(training_batches(data, 10, 1, 0), 11))
    assert sorted(epoch) == list(range(103)) and (np.diff(data.lengths[epoch, 0]) >= 0).all()


def test_the_hash_behind_the_order_is_splitmix64():
    assert scramble(np.array([0]), 0)[0] == 0xE220A8397B1DCDAF


@pytest.mark.parametrize("seed", range(200))
def test_any_split_has_every_example_once_and_nothing_larger_than_planned(seed):
    chance = np.random.default_rng(seed)
    data, stages, micros, batch_size = (int(chance.integers(1, high)) for high in (6, 3, 7, 100))
    splitter = Splitter(Layout(data, stages, 1, micros), batch_size, (51, 51), False)
    lengths = chance.integers(1, chance.integers(2, 53), (chance.integers(1, batch_size + 1), 2))
    split = splitter.split(lengths)
    assert len(split) == micros if stages > 1 else 1 <= len(split) <= micros
    assert all(len(micro) == data for micro in split)
    parts = [part for micro in split for part in micro if len(part)]
    assert sorted(np.concatenate(parts)) == list(range(len(lengths)))
    even = [part for micro in splitter.evenly(len(lengths)) for part in micro]
    assert (
        list(np.concatenate(even)) == list(range(len(lengths))) and max(map(len, even)) <= splitter.worst_rows
    )
    for part in parts:
        assert (bucket(len(part)) * lengths[part].max(axis=0) <= splitter.worst_rows * 51).all()


@pytest.mark.parametrize("seed", range(20))
def test_shuffling_in_piles_gives_the_order_of_one_sort(seed, monkeypatch):
    chance = np.random.default_rng(seed)
    count, batch_size, pile = (int(chance.integers(1, high)) for high in (900, 40, 8 if seed % 2 else 400))
    monkeypatch.setattr(ordering, "_PILE", pile)
    data = SimpleNamespace(lengths=np.ones((count, 1)), sort_window=chance.integers(1, 5), order="shuffled")
    steps = steps_per_epoch(data, batch_size)
    expected = np.concatenate([np.argsort(scramble(np.arange(count), seed, epoch)) for epoch in (3, 4)])
    done = int(chance.integers(steps))
    batches = take(training_batches(data, batch_size, seed, 3 * steps + done), 2 * steps - done)
    assert np.array_equal(np.concatenate(batches), expected[done * batch_size :])


@pytest.mark.parametrize("seed", range(90))
def test_the_ranks_are_fed_every_token_of_an_epoch_once_under_any_layout(seed):
    chance = np.random.default_rng(seed)
    copies, vocab, stages, micros, batch_size, count, window = (
        int(chance.integers(1, high)) for high in (4, 3, 3, 5, 30, 70, 4)
    )
    data = examples(count, window, ["shuffled", "shortest first", "streams"][seed % 3])
    own = np.arange(51)[:, None] < data.lengths[:, 1]
    tokens = np.where(own, np.arange(own.size).reshape(own.shape), -1)  # Each is different.

    def collate(indices, rows, lengths):
        padding = ((0, 0), (0, rows - len(indices)))
        return {"tokens": np.pad(tokens[: lengths[1], indices], padding, constant_values=-1)}

    data.collate, layout = collate, Layout(copies * vocab, stages, vocab, micros)
    shapes = (*padded_lengths(data, batch_size), (51, 51)) if chance.integers(2) else ()
    splitter = Splitter(layout, batch_size, (51, 51), bool(chance.integers(2)), shapes)
    steps, fed = steps_per_epoch(data, batch_size), []
    for step, indices in enumerate(itertools.islice(training_batches(data, batch_size, seed, 0), steps), 1):
        for rank in layout.holders((stages - 1,), None):
            place = layout.vocab_group(rank).index(rank)
            batch = Feed(splitter, rank, seed).batch(data, indices, step)
            fed += [micro[place]["tokens"].ravel() for micro in batch.micros]
    fed = np.concatenate(fed)
    assert np.array_equal(np.sort(fed[fed >= 0]), tokens[own])


def test_the_split_is_by_cost_not_by_count():
    lengths = np.array([[50, 50]] * 8 + [[5, 5]] * 56)
    (parts,) = Splitter(Layout(data=2), 64, (50, 50), False).split(lengths)
    assert [len(part) for part in parts] == [8, 56]


def test_static_shapes_follow_the_data_and_hold_any_batch():
    data = examples(4000, 20)
    data.lengths = np.repeat([[5, 7], [20, 18], [33, 40]], [2400, 1200, 400], axis=0)
    assert padded_lengths(data, 1) == ((5, 7), (20, 18), (33, 40))
    data = examples(4000, 20)
    data.lengths[-1] = (90, 3)
    shapes = padded_lengths(data, 10)
    assert len(shapes) == MOST_SHAPES and shapes[-1] == (90, 51)
    splitter = Splitter(Layout(), 10, (90, 51), False, shapes)
    for batch in take(training_batches(data, 10, 7, 0), 400):
        assert (data.lengths[batch] <= splitter.padded(data.lengths[batch])).all()


@pytest.mark.parametrize("seed", range(20))
def test_validation_has_every_example_once_and_no_batch_larger_than_training(seed):
    chance = np.random.default_rng(seed)
    data, layout = examples(90, 1), Layout(int(chance.integers(1, 4)), 1, 1, int(chance.integers(1, 3)))
    data.lengths[:3] = (390, 60), (52, 9), (20, 200)

    def collate(indices, rows, lengths):
        assert (data.lengths[indices] <= lengths).all()
        return {
            "ids": np.pad(indices, (0, rows - len(indices)), constant_values=-1),
            "lengths": np.array(lengths),
        }

    data.collate, splitter = collate, Splitter(layout, 48, (51, 51), False, ((51, 51),) * (seed % 2))
    feeds = [
        ValidationFeed(data, Feed(splitter, rank, 0), parts=1 + seed % 3) for rank in range(layout.ranks)
    ]
    fed = [micro[0] for feed in feeds for batch in feed.batches() for micro in batch.micros]
    assert sorted(i for fields in fed for i in fields["ids"] if i >= 0) == list(range(90))
    for fields in fed:
        rows = max((fields["ids"] >= 0).sum(), 1)
        assert (rows * fields["lengths"] <= splitter.worst_rows * 51).all()


def test_shapes_are_few_and_waste_little():
    assert len({bucket(n) for n in range(1, 257)}) <= 40
    assert all(n <= bucket(n) <= 1.125 * n + 1 for n in range(1, 5000))
    assert all(0 < chunk_size(n, 1000) <= 1000 for n in range(5000))


@pytest.mark.parametrize(
    ("schedule", "step", "expected"),
    [
        ("constant", 5, 0.5),
        ("constant", 999, 1.0),
        ("exponential", 111, 0.55),
        ("staircase", 110, 1.0),
        ("staircase", 111, 0.55),
        ("plateau", 999, 0.325),
        ("inverse_sqrt", 40, 0.55),
        ("cosine", 11, 1.0),
        ("cosine", 61, 0.55),
        ("cosine", 999, 0.1),
    ],
)
def test_learning_rate(schedule, step, expected):
    train = Train(learning_rate=1, min_learning_rate=0.1, warmup_steps=10, decay_steps=100, schedule=schedule)
    assert learning_rate(train, step, plateaus=2) == pytest.approx(expected)
