"""Models that train under a memory cap. Every run is real, and the allocator enforces the cap."""

from runner import EUROPARL, MIB, launch, row, table

ADAM_BYTES = 16
"""A weight, its gradient and two moments. So no more than cap / 16 weights fit on one device."""


def language_model(words: int, width: int, layers: int) -> list[str]:
    sizes = {"vocab_size": words, "embedding_size": width, "state_size": width, "num_layers": layers}
    batch = ["train.batch_size=16", "data.seq_length=16", "train.precision=float32"]
    return [*(f"model.{key}={value}" for key, value in sizes.items()), *batch]


CASES = [
    ("WMT17", "nematus_wmt17", EUROPARL, 1, 4096),
    ("WMT17, float32", "nematus_wmt17", [*EUROPARL, "train.precision=float32"], 1, 4096),
    ("WMT17", "nematus_wmt17", EUROPARL, 1, 2048),
    ("WMT17", "nematus_wmt17", EUROPARL, 4, 1536),
    ("WMT17", "nematus_wmt17", EUROPARL, 8, 768),
    ("lstm_lm, 230,000 words", "lstm_lm", language_model(230_000, 256, 1), 4, 512),
    ("lstm_lm, 24 layers", "lstm_lm", language_model(200, 760, 24), 4, 512),
    ("lstm_lm, 150,000 words", "lstm_lm", language_model(150_000, 256, 1), 8, 256),
    ("lstm_lm, 16 layers", "lstm_lm", language_model(200, 768, 16), 8, 256),
]


def main() -> None:
    table(
        "Model",
        "Float32 weights",
        "Devices",
        "Cap",
        "Layout",
        "Peak",
        "Predicted",
        "x the most on one device",
        "Retried",
    )
    for name, recipe, sets, devices, cap in CASES:
        run = launch(recipe, sets, 2, "--cpus", devices, "--memory", f"{cap}MiB")
        predicted = f"{max(run.plan['peak_bytes']) / MIB:.0f} MiB"
        count = run.plan["parameters"]
        peak, growth = f"{max(run.peaks) / MIB:.0f} MiB", f"{count * ADAM_BYTES / (cap * MIB):.2f}"
        row(
            name,
            f"{4 * count / MIB:.0f} MiB",
            devices,
            f"{cap} MiB",
            run.layout,
            peak,
            predicted,
            growth,
            run.retried,
        )


if __name__ == "__main__":
    main()
