"""For random models and layouts: a checkpoint that passes through the ranks' buffers comes out unchanged."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from helpers import tensors
from mgpu.data.prepared import prepare
from mgpu.engine.chain import Chain
from mgpu.engine.flat_params import FlatParams
from mgpu.engine.layout import SLOTS, Layout, Plan
from mgpu.engine.optimizer import Optimizer
from mgpu.engine.recurrent_state import Carry
from mgpu.engine.split import Splitter
from mgpu.recipe.load import find, load
from mgpu.run.checkpoints import CARRIED, WEIGHTS, Checkpoints, Progress, tensor_path
from mgpu.run.tensor_files import TensorFile, fill

ALONE = SimpleNamespace(size=1, connect=lambda _: None, start_all_gather=lambda *_: None, finish=lambda: None)
"""Saving and loading touch only a rank's own part, so the ranks can take turns in one process."""


def random_task(chance, folder):
    (folder / "text").write_text("the quick brown fox jumps over a lazy dog " * 20)
    width, layers = chance.integers(3, 40), chance.integers(1, 4)
    name, keys = "chatbot_rnn", f"rnn_size={width} num_layers={layers}"
    if chance.random() < 0.6:
        name, keys = "lstm_lm", f"state_size={width} embedding_size={width} num_layers={layers}"
        keys += f" vocab_size={chance.integers(8, 300)} tie_embeddings={chance.choice(['true', 'false'])}"
    overrides = [
        *(f"model.{key}" for key in keys.split()),
        f"data.train={folder / 'text'}",
        "data.seq_length=4",
    ]
    return load(find(name), overrides).task()


def random_plan(chance, chain):
    data, stages = int(chance.integers(1, 7)), int(chance.integers(1, 4))
    vocab = int(chance.choice([n for n in range(1, data + 1) if data % n == 0]))
    layout = Layout(data, stages, vocab, int(chance.integers(1, 4)), bool(chance.integers(2)))
    places = np.sort(chance.integers(stages, size=len(chain.links))).tolist()
    stage_of = {link.name: places.pop(0) for link in chain.links}
    storage = {
        "shard": chance.choice(["optimizer", "weights"]),
        "offload": chance.choice(["none", "optimizer"]),
    }
    return Plan.model_construct(layout=layout, stage_of=stage_of, xla="none", piece=1024, **storage)


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_reads_what_any_other_wrote(seed, tmp_path):
    chance = np.random.default_rng(seed)
    task, batch = random_task(chance, tmp_path), int(chance.integers(1, 20))
    rule = chance.choice(["adam", "sgd", "nesterov"])
    kinds = (WEIGHTS, *SLOTS[rule])
    checkpoints, source, truth = Checkpoints(tmp_path), tmp_path, {}
    for step, precision in enumerate(["float32", str(chance.choice(["float32", "bfloat16"])), "float32"], 1):
        chain = Chain(task, prepare(task).folder, precision)
        plan = random_plan(chance, chain)
        splitter, ranks = Splitter(plan.layout, batch, (4,), False), []
        for rank in range(plan.layout.ranks):
            store, carry = FlatParams(chain, plan, rank), Carry(chain, plan, splitter, rank)
            sharded = Optimizer(store, ALONE, plan, SLOTS[rule])
            ranks.append(dict.fromkeys(kinds, sharded) | {CARRIED: carry})
        shapes = dict.fromkeys(kinds, store.shapes) | {CARRIED: carry.shapes}
        for kind in () if truth else shapes:
            # Carried state is kept in the working precision, in which small whole numbers are exact.
            draw = (lambda s: chance.integers(1, 200, s)) if kind == CARRIED else chance.standard_normal
            truth[kind] = {name: np.float32(draw(shape)) for name, shape in shapes[kind].items()}
            save_file(truth[kind], tensor_path(source, kind))

        partial, sums = checkpoints.begin(shapes), {}
        for kind, expected in truth.items():
            for parts in ranks:
                parts[kind].load(kind, TensorFile(tensor_path(source, kind)).read)
            ranges = [part for parts in ranks for part in parts[kind].dump(kind)]
            assert sum(len(values) for _, _, values in ranges) == sum(map(math.prod, shapes[kind].values()))
            sums[kind] = fill(tensor_path(partial, kind), shapes[kind], ranges)
            np.testing.assert_equal(tensors(partial, kind), expected)
        checkpoints.commit(partial, Progress(precision=precision, step=step), sums, keep=1)
        source = checkpoints.path(step)

        for bucket in store.buckets:  # The working weights are the right ones too, not only the stored ones.
            own = bucket.own_weights.numpy()
            for name, start, place in bucket.overlaps(bucket.first, bucket.share):
                rows = truth[WEIGHTS][name].ravel()[start:][: len(own[place])]
                np.testing.assert_array_equal(own[place], rows.astype(own.dtype))
