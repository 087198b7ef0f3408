import keras
import numpy as np
from keras import layers

x = np.random.rand(50, 10, 10, 1).astype("float32")
y = np.random.randint(4, size=50)
model = keras.Sequential(
    [
        keras.Input((10, 10, 1)),
        layers.Conv2D(6, 3, use_bias=False),
        layers.BatchNormalization(momentum=0.8),
        layers.Activation("relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(8, use_bias=False, kernel_regularizer="l2"),
        layers.BatchNormalization(epsilon=0.1),  # The variance of two rows would magnify rounding.
        layers.Dense(4, activation="softmax"),
    ],
    name="cnn",
)
model.compile(
    keras.optimizers.SGD(0.05, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"]
)
schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
# The last batch has two rows, fewer than three ranks.
history = model.fit(
    x,
    y,
    batch_size=19,
    epochs=3,
    validation_split=0.2,
    class_weight={0: 2, 1: 1, 2: 1, 3: 0.5},
    callbacks=[schedule],
)
results = history.history | {"predictions": model.predict(x[:3]), "moving": model.layers[1].moving_variance}
