"""KerasHub's encoder layers under a padding mask, and four of its task models."""

import tempfile

import keras
import numpy as np
from keras_hub import layers, models

ids = np.random.randint(1, 1000, size=(12, 8))
real = np.arange(8) < np.random.randint(2, 7, size=(12, 1))
ids, labels, results = ids * real, np.random.randint(2, size=12), {}
from_logits = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def train(model, *data, **options):
    model.set_weights([w + np.random.normal(0, 0.3, w.shape) for w in model.get_weights()])
    model.compile(optimizer=keras.optimizers.SGD(0.05), loss=from_logits, weighted_metrics=["accuracy"])
    history = model.fit(*data, batch_size=6, epochs=2, shuffle=False, verbose=0, **options).history
    results.update({f"{model.name} {key}": values for key, values in history.items()})
    results[f"{model.name} weights"] = np.concatenate([w.ravel() for w in model.get_weights()])


tokens = keras.Input((8,), dtype="int32")
x = layers.TokenAndPositionEmbedding(1000, 8, 8, mask_zero=True)(tokens)
for _ in range(2):
    x = layers.TransformerEncoder(16, 2)(x)
train(keras.Model(tokens, keras.layers.Dense(2)(x[:, 0]), name="encoder"), ids, labels)

sizes = {"vocabulary_size": 1000, "num_layers": 1, "hidden_dim": 8, "intermediate_dim": 16, "dropout": 0}
x, following = {"token_ids": ids, "padding_mask": real}, np.roll(ids, -1, axis=1)
backbone = models.GPT2Backbone(num_heads=2, max_sequence_length=8, **sizes)
train(gpt2 := models.GPT2CausalLM(backbone, name="gpt2"), x, following, sample_weight=real)
results["gpt2 evaluated loss"] = gpt2.evaluate(x, following, sample_weight=real, verbose=0)
results["gpt2 predictions"] = gpt2.predict(x, verbose=0)[..., ::100]
gpt2.compile(sampler="greedy")
results["gpt2 generated"] = gpt2.generate(x, stop_token_ids=None)["token_ids"]
with tempfile.TemporaryDirectory() as folder:
    gpt2.save(path := f"{folder}/gpt2.keras")
    results["gpt2 saved"] = np.concatenate([w.ravel() for w in keras.saving.load_model(path).get_weights()])

backbone = models.GemmaBackbone(num_query_heads=2, num_key_value_heads=1, head_dim=4, **sizes)
train(models.GemmaCausalLM(backbone, name="gemma"), x, following, sample_weight=real)

backbone = models.LlamaBackbone(num_query_heads=2, num_key_value_heads=1, **sizes)
backbone.enable_lora(rank=2)
train(models.LlamaCausalLM(backbone, name="llama"), x, following, sample_weight=real)

backbone = models.BertBackbone(num_heads=2, max_sequence_length=8, **sizes)
train(models.BertTextClassifier(backbone, 2, dropout=0, name="bert"), x | {"segment_ids": ids % 2}, labels)
