"""Every parallel path against one device, in float32 with dropout on. `--matrix` runs all layouts."""

import os
from importlib.util import find_spec

import numpy as np
import pytest

import worlds
from helpers import SMALL, TESTS, TINY_LM, assert_same_tensors, tensors, write_corpus

# 61 pairs in batches of 12 leave a last batch of one. Sentences of 2 and 50 tokens share a batch.
LENGTHS = [50, 2, *np.random.default_rng(0).integers(2, 9, 59)]
EPOCH = 6


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    nematus = [
        f"data.train={write_corpus(folder / 'train', LENGTHS)}",
        f"data.valid={write_corpus(folder / 'valid', [3, 7, 5, 4, 6], seed=1)}",
        "data.maxlen=50",
        "model.embedding_size=24",
        "model.state_size=32",
        "model.rnn_use_dropout=true",
        "model.label_smoothing=0.1",
        "train.batch_size=12",
        "train.learning_rate=0.001",
        "train.warmup_steps=0",
        "train.precision=float32",
    ]
    lm = [*TINY_LM, "model.num_layers=3", "model.tie_embeddings=true", "model.label_smoothing=0.1"]
    # An epoch of the chatbot has 8 steps, and its last is short, so its state restarts twice.
    (folder / "chat").write_text((folder / "train" / "source").read_text()[:720])
    chat = [*SMALL["chatbot_rnn"], f"data.train={folder / 'chat'}", f"data.valid={folder / 'chat'}"]
    transformer = ["model.width=16", "model.depth=2", "data.length=8", f"data.valid={folder / 'chat'}"]
    transformer += ["train.batch_size=12", "train.precision=float32"]
    others = {name: (name, [*overrides, "train.optimizer=adam"]) for name, overrides in SMALL.items()}
    return others | {
        "nematus": ("demo", nematus),
        "lstm_lm": ("lstm_lm", lm),
        "chatbot_rnn": ("chatbot_rnn", chat),
        "transformer": (str(TESTS.parent / "examples" / "transformer" / "recipe.yaml"), transformer),
    }


def case(models, model, layout="", **more):
    recipe, overrides = models[model]
    return {
        "recipe": recipe,
        "overrides": [*overrides, *(f"parallel.{pin}" for pin in layout.split())],
    } | more


@pytest.fixture(scope="module")
def oracle(models, tmp_path_factory):
    cases = [
        case(
            models,
            model,
            "microbatches=1 recompute=none" + " xla=none" * (model in SMALL),
            samples=2,
            validate=EPOCH,
        )
        for model in models
    ]
    return dict(zip(models, worlds.train(tmp_path_factory.mktemp("oracle"), 1, cases), strict=True))


def every_layout(ranks):
    for stages in (n for n in range(1, ranks + 1) if ranks % n == 0):
        for vocab in (n for n in range(1, ranks + 1) if ranks // stages % n == 0):
            layout = f"stages={stages} vocab={vocab} microbatches={1 + (stages + vocab) % 3}"
            quick = " xla=none" * (ranks > 2)  # Compiling on more ranks than cores is most of the time.
            yield from (("nematus", layout + quick), ("lstm_lm", f"{layout} split=rows"))
            yield "transformer", layout + quick
            for model in ("nematus", "transformer") if stages < ranks else ():
                yield model, f"{layout} shard=weights offload=optimizer recompute=attention xla=none"
            for model in SMALL if vocab == 1 else ("chatbot_rnn", "wavenet"):
                yield model, f"{layout} split=rows xla=none"
            for model in ("lstm_lm", "chatbot_rnn") if stages > 1 else ():
                yield model, f"stages={stages} vocab={vocab} microbatches=3 split=time"


SAMPLE = {
    1: [
        ("nematus", "microbatches=5 recompute=time loss_chunk=64 xla=none"),
        ("nematus", "xla=blocks"),
        ("lstm_lm", "xla=blocks recompute=time offload=optimizer"),
    ],
    2: [
        ("nematus", "stages=1 vocab=1"),
        ("transformer", "stages=1 shard=weights microbatches=2 recompute=attention xla=blocks"),
        ("lstm_lm", "stages=2 microbatches=3 split=time recompute=block"),
        *((model, "stages=1 xla=blocks") for model in SMALL),
        ("deepspeech", "stages=2 microbatches=2 split=rows recompute=time xla=none"),
        ("chatbot_rnn", "stages=2 microbatches=3 split=time"),
        ("chatbot_rnn", "stages=2 microbatches=3 split=time xla=blocks"),
    ],
    3: [
        ("nematus", "stages=1 vocab=3 shard=weights offload=optimizer xla=none"),
        ("lstm_lm", "stages=3 microbatches=4 split=rows"),
    ],
    4: [
        ("nematus", "stages=2 vocab=2 microbatches=2 recompute=block xla=none"),
        ("lstm_lm", "stages=1 vocab=2"),
        ("lstm_lm", "stages=2 microbatches=3 split=time shard=weights xla=none"),
        ("transformer", "stages=2 vocab=2 microbatches=2 shard=weights recompute=block xla=none"),
        ("lstm_lm", "stages=2 vocab=2 microbatches=2 split=rows loss_chunk=16 xla=blocks"),
    ],
}
ALL_AXES = "stages=2 vocab=2 microbatches=2"
MATRIX = {ranks: SAMPLE[ranks] + list(every_layout(ranks)) for ranks in SAMPLE} | {
    8: [
        ("nematus", f"{ALL_AXES} xla=none"),
        ("lstm_lm", f"{ALL_AXES} split=rows"),
        ("lstm_lm", f"{ALL_AXES} split=time"),
    ]
}


def assert_same_steps(found, expected):
    for key, tolerance in (("loss", 1e-5), ("norm", 1e-2), ("tokens", 0)):
        np.testing.assert_allclose(
            [s[key] for s in found], [s[key] for s in expected], rtol=tolerance, err_msg=key
        )


def compare(models, oracle, folder, ranks, layouts, transport="mpi", **environment):
    """Each layout trains from the start, and then resumes from the halfway checkpoint of the one before."""
    halfway = {model: result["out"] / f"step-{worlds.HALFWAY}" for model, result in oracle.items()}
    cases = []
    for number, (model, layout) in enumerate(layouts):
        cases.append(
            case(
                models,
                model,
                layout,
                resume=str(halfway[model]),
                samples=2,
                validate=3 * EPOCH,
                rehearse=True,
            )
        )
        halfway[model] = folder / str(number) / f"step-{worlds.HALFWAY}"
    results = worlds.train(folder, ranks, cases, transport, **environment)
    for (model, layout), result in zip(layouts, results, strict=True):
        expected, steps = oracle[model]["steps"], result["steps"]
        worst = max(
            abs(ours["loss"] / theirs["loss"] - 1) for ours, theirs in zip(steps, expected, strict=True)
        )
        print(f"{transport} on {ranks}: {model} {layout}: losses within {worst:.1e}")
        assert_same_steps(steps, expected)
        assert steps[0]["norm"] == pytest.approx(expected[0]["norm"], rel=1e-5)  # Before rounding can grow.
        assert_same_steps(result["resumed"], expected[worlds.HALFWAY :])
        assert steps[3 * EPOCH - 1]["valid"] == pytest.approx(expected[3 * EPOCH - 1]["valid"], rel=1e-5)
        assert result["samples"] == oracle[model]["samples"]
        # Adam turns the rounding of a gradient near zero into a whole step, so these are looser.
        for kind, tolerance in (("weights", 1e-3), ("adam_m", 1e-2), ("adam_v", 1e-2)):
            final = (tensors(one["out"] / f"step-{worlds.STEPS}", kind) for one in (result, oracle[model]))
            assert_same_tensors(*final, tolerance)
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3, pytest.param(4, marks=pytest.mark.versions), 8])
def test_layouts_train_like_one_device(models, oracle, tmp_path, request, ranks):
    layouts = (MATRIX if request.config.getoption("matrix") else SAMPLE).get(ranks)
    if not layouts:
        pytest.skip("runs with --matrix")
    compare(models, oracle, tmp_path, ranks, layouts)


@pytest.mark.skipif(not find_spec("horovod"), reason="needs `mgpu doctor --install-horovod`")
@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_layouts_train_like_one_device_over_horovod(models, oracle, tmp_path, request, ranks):
    layouts = MATRIX[ranks] if request.config.getoption("matrix") else SAMPLE[4][2:3] if ranks == 4 else None
    if not layouts:
        pytest.skip("runs with --matrix")
    compare(models, oracle, tmp_path, ranks, layouts, "horovod")


def test_nccl_transport_passes_the_right_buffers(models, oracle, tmp_path):
    """Against a stand-in for NCCL on host memory. This says nothing about a real GPU."""
    path = os.pathsep.join([str(TESTS / "fakes"), os.environ["PYTHONPATH"]])
    compare(
        models,
        oracle,
        tmp_path,
        4,
        [("lstm_lm", f"{ALL_AXES} shard=weights xla=none")],
        "nccl",
        PYTHONPATH=path,
    )


def test_an_uneven_epoch_uses_every_example_once(models, oracle):
    """The layouts above match these steps, so they also survive the last batch of one on 3 and 4 ranks."""
    steps = oracle["nematus"]["steps"]
    assert [step["examples"] for step in steps[:EPOCH]] == [12, 12, 12, 12, 12, 1]
    target = models["nematus"][1][0].split('"')[3]
    with open(target) as file:
        tokens = sum(len(line.split()) + 1 for line in file)
    assert [sum(step["tokens"] for step in steps[i : i + EPOCH]) for i in (0, 6, 12)] == [tokens] * 3


def test_memory_and_traces_stay_flat_over_epochs_with_validation(oracle):
    steps = oracle["nematus"]["steps"]
    assert steps[3 * EPOCH]["functions"] <= steps[EPOCH]["functions"]
    # The allocator counts whole blocks, so single steps scatter by 5% either way.
    early, late = np.array_split([step["memory"] for step in steps], 2)
    assert late.mean() <= 1.08 * early.mean()


def test_a_tied_table_costs_a_rank_no_more_among_more_ranks(models, tmp_path):
    large = ["model.vocab_size=40000", "model.num_layers=1", "parallel.stages=1", "parallel.xla=none"]
    found = {}
    for ranks in (2, 4):
        cases = [case(models, "lstm_lm", f"vocab={vocab}", steps=1, validate=2) for vocab in (1, ranks)]
        found[ranks] = worlds.train(
            tmp_path / str(ranks), ranks, [c | {"overrides": c["overrides"] + large} for c in cases]
        )
    table = 40000 * 16
    for key in ("held", "summed"):  # Elements that a rank holds, and that it passes to collectives.
        assert max(found[4][0][key]) < 1.01 * max(found[2][0][key]) < 1.1 * table
    assert max(found[4][1]["held"]) < 0.3 * table
    assert max(found[4][1]["summed"]) < 0.01 * table
