"""Fine-tunes a pretrained GPT-2 on a text with one example a line. See docs/large-models.md."""

import argparse
from pathlib import Path

import keras
import keras_hub
import tensorflow as tf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", type=Path)
parser.add_argument("valid", type=Path)
parser.add_argument("--model", default="hf://openai-community/gpt2", help="a KerasHub preset, or a folder")
parser.add_argument("--lora", type=int, metavar="RANK", help="train only low-rank adapters")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--steps", type=int, default=100, help="in each epoch")
parser.add_argument("--length", type=int, default=32, help="tokens in an example")
parser.add_argument("--save", default="gpt2.keras")
options = parser.parse_args()


def examples(path: Path) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(path.read_text("utf-8-sig").splitlines())


keras.utils.set_random_seed(1)
model = keras_hub.models.GPT2CausalLM.from_preset(options.model)
model.preprocessor.sequence_length = options.length
if options.lora:
    model.backbone.enable_lora(options.lora)
model.compile(optimizer=keras.optimizers.AdamW(5e-5, global_clipnorm=1.0), sampler="greedy")

train = examples(options.train).shuffle(10_000).repeat().batch(16)
valid = examples(options.valid).take(128).batch(16)
print("Validation loss before training:", model.evaluate(valid, verbose=0)[0])
model.fit(train, validation_data=valid, epochs=options.epochs, steps_per_epoch=options.steps, verbose=2)
model.save(options.save)
print(model.generate("a man", max_length=options.length))
