"""ResNet-50, EfficientNetB0 and a Transformer of nested models, each for two steps. Noise is on."""

import keras
import numpy as np
from keras import applications, layers

results = {}


def train(model, x, rate):
    model.compile(keras.optimizers.SGD(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(x, np.arange(len(x)) % 10, batch_size=len(x), epochs=2, shuffle=False, verbose=0)
    results[f"{model.name} loss"] = history.history["loss"]
    results[f"{model.name} head"] = model.get_weights()[-1]


def encoder_layer():
    x = keras.Input((12, 32))
    h = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16, dropout=0.1)(x, x))
    feed_forward = keras.Sequential([layers.Dense(64, "gelu"), layers.Dropout(0.1), layers.Dense(32)])
    return keras.Model(x, layers.LayerNormalization()(h + feed_forward(h)))


encoder = keras.Sequential([keras.Sequential([encoder_layer(), encoder_layer()]) for _ in range(2)])
stack = [layers.Embedding(50, 32), encoder, layers.GlobalAveragePooling1D(), layers.Dense(10)]
train(keras.Sequential(stack, name="nested"), np.random.randint(50, size=(8, 12)), 0.05)

images = 255 * np.random.rand(8, 64, 64, 3).astype("float32")
for network in (applications.ResNet50, applications.EfficientNetB0):
    model = network(weights=None, input_shape=(64, 64, 3), classes=10, classifier_activation=None)
    # With residual branches at full strength, rounding alone changes the first gradient by several percent.
    for layer in (layer for layer in model.layers if layer.name.endswith(("_3_bn", "_project_bn"))):
        layer.gamma.assign(0.1 * layer.gamma)
    train(model, images, 1e-4)
