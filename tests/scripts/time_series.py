"""Forecasting from windows of a series, with a dilated causal convolution and stacked GRUs."""

import keras
import numpy as np
from keras import layers

series = np.cumsum(np.random.randn(48, 3), axis=0).astype("float32")
windows = keras.utils.timeseries_dataset_from_array
training = windows(series[:31], series[11:, 0], 6, sampling_rate=2, batch_size=8, shuffle=True, seed=1)
validation = windows(series[26:-1], series[37:, 0], 6, sampling_rate=2, batch_size=8)
normalization = layers.Normalization()
normalization.adapt(series[None])
model = keras.Sequential(
    [
        keras.Input((6, 3)),
        normalization,
        layers.Conv1D(6, 2, padding="causal", dilation_rate=2, activation="relu"),
        layers.GRU(5, return_sequences=True),
        layers.GRU(4),
        layers.Dense(1),
    ],
    name="time_series",
)
metrics = ["mae", keras.metrics.RootMeanSquaredError(), keras.metrics.R2Score()]
model.compile(keras.optimizers.SGD(0.05, clipnorm=1.0), keras.losses.Huber(), metrics=metrics)
halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
results = model.fit(training, validation_data=validation, epochs=2, callbacks=[halving], verbose=0).history
results["predictions"] = model.predict(validation, verbose=0)
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
