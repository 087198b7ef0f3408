"""Columns of a table, with strings among them, which the model encodes itself. The classes have weights."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.utils import FeatureSpace

columns = {
    "age": np.random.uniform(20, 70, (21, 1)).astype("float32"),
    "town": np.random.choice(["Ayr", "Bude", "Cork", "Deal"], (21, 1)),
    "rooms": np.random.choice([1, 2, 5, 9], (21, 1)),
    "floor": np.random.randint(4, size=(21, 1)),
}
data = tf.data.Dataset.from_tensor_slices((columns, np.random.randint(2, size=21))).batch(8)
results = {}


def train(name, inputs, features):
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Dense(8, "relu")(features)), name=name)
    metrics = ["accuracy", keras.metrics.AUC(), keras.metrics.Precision(), keras.metrics.FalseNegatives()]
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=metrics)
    history = model.fit(
        data, epochs=2, class_weight={0: 0.5, 1: 2.0}, validation_data=data, verbose=0
    ).history
    results.update({f"{name} {key}": values for key, values in history.items()})
    results[f"{name} predictions"] = model.predict(data, verbose=0)


def encoded(layer, name):
    layer.adapt(columns[name])
    return layer(inputs[name])


inputs = {name: keras.Input((1,), dtype=x.dtype.name, name=name) for name, x in data.element_spec[0].items()}
features = [
    encoded(layers.Normalization(), "age"),
    layers.Flatten()(layers.Embedding(5, 3)(encoded(layers.StringLookup(), "town"))),
    encoded(layers.IntegerLookup(output_mode="multi_hot"), "rooms"),
    layers.CategoryEncoding(4, "one_hot")(inputs["floor"]),
]
train("lookups", inputs, layers.concatenate(features))

kinds = {
    "age": FeatureSpace.float_discretized(3),
    "town": "string_categorical",
    "rooms": "integer_categorical",
    "floor": FeatureSpace.integer_hashed(3),
}
space = FeatureSpace(kinds, crosses=[("town", "rooms")], crossing_dim=4)
space.adapt(data.map(lambda x, y: x))
train("feature_space", space.get_inputs(), space.get_encoded_features())
