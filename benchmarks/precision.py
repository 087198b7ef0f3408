"""Whether bfloat16 learns as well as float32 at WMT17's depths, on Multi30k at reduced width."""

import json
from concurrent.futures import ThreadPoolExecutor

from runner import CORES, DATA, launch, row, table

STEPS, EVERY = 300, 100
SETS = [
    *(
        f"data.{key}={json.dumps([str(DATA / 'multi30k' / f'{split}.tok.{side}') for side in ('en', 'de')])}"
        for key, split in (("train", "train"), ("valid", "val"))
    ),
    *(f"model.{side}_vocab_size=4000" for side in ("source", "target")),
    "model.embedding_size=64",
    "model.state_size=96",
    "train.batch_size=32",
    "train.learning_rate=0.002",
    f"train.validate_every={EVERY}",
]


def curve(precision: str, seed: int, core: int) -> list[str]:
    run = launch(
        "nematus_wmt17", [*SETS, f"train.precision={precision}", f"train.seed={seed}"], STEPS, cores=[core]
    )
    return [precision, str(seed), *(f"{record['valid_loss']:.3f}" for record in run.validations)]


def main() -> None:
    table("Validation loss", "Seed", *(f"Step {step}" for step in range(EVERY, STEPS + 1, EVERY)))
    with ThreadPoolExecutor(2) as pool:
        for seed in (1, 2, 3, 4):
            for cells in pool.map(curve, ("float32", "bfloat16"), (seed, seed), (CORES[0], CORES[-1])):
                row(*cells)


if __name__ == "__main__":
    main()
