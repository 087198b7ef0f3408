import keras
import numpy as np
from keras import layers

x = np.random.rand(40, 12).astype("float32")
encoder = keras.Sequential(
    [layers.Dense(8, "relu"), layers.Dense(3, activity_regularizer=keras.regularizers.L1(0.1))]
)
decoder = keras.Sequential(
    [layers.Dense(8, "relu", kernel_constraint="max_norm"), layers.Dense(12, "sigmoid")]
)
inputs = keras.Input((12,))
model = keras.Model(inputs, decoder(encoder(inputs)), name="autoencoder")
model.compile(keras.optimizers.Lamb(0.01), "binary_crossentropy", metrics=["mae"], steps_per_execution=2)
results = model.fit(x, x, batch_size=10, epochs=3, validation_data=(x[:9], x[:9]), verbose=0).history
results["code"] = encoder.predict(x[:2], verbose=0)
