import keras
import numpy as np
from keras import layers

x = {"series": np.random.rand(35, 5, 3), "facts": np.random.rand(35, 4)}
y = {"price": np.random.rand(35), "kind": np.random.randint(3, size=35)}
weights = {"price": np.random.rand(35), "kind": np.random.rand(35)}
inputs = {"series": keras.Input((5, 3), name="series"), "facts": keras.Input((4,), name="facts")}
series = layers.GRU(6)(layers.SimpleRNN(4, return_sequences=True)(inputs["series"]))
joined = layers.Concatenate()([series, layers.Dense(5, "relu")(inputs["facts"])])
outputs = {
    "price": layers.Dense(1, name="price")(joined),
    "kind": layers.Dense(3, "softmax", name="kind")(joined),
}
model = keras.Model(inputs, outputs, name="several_outputs")
model.compile(
    keras.optimizers.Adam(0.01, amsgrad=True, clipvalue=0.1),
    loss={"price": "huber", "kind": "sparse_categorical_crossentropy"},
    loss_weights={"price": 2.0, "kind": 0.5},
    metrics={"price": [keras.metrics.RootMeanSquaredError(), keras.metrics.R2Score()], "kind": ["accuracy"]},
)
results = model.fit(
    x, y, sample_weight=weights, batch_size=16, epochs=3, validation_data=(x, y), verbose=0
).history
