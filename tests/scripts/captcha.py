"""Reading text from images: convolutions, a bidirectional LSTM, and a last layer that adds the CTC loss."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


class Alignment(layers.Layer):
    def call(self, labels, logits):
        ones = ops.ones((ops.shape(labels)[0],), "int32")
        lengths = ops.shape(labels)[1] * ones, ops.shape(logits)[1] * ones
        self.add_loss(ops.mean(ops.ctc_loss(labels, logits, *lengths)))
        return ops.softmax(logits)


image, label = keras.Input((16, 6, 1), name="image"), keras.Input((None,), dtype="int32", name="label")
x = layers.Conv2D(4, 3, padding="same", activation="relu", kernel_initializer="he_normal")(image)
x = layers.Dense(8, "relu")(layers.Reshape((8, 12))(layers.MaxPooling2D()(x)))
logits = layers.Dense(7)(layers.Bidirectional(layers.LSTM(5, return_sequences=True))(x))
model = keras.Model([image, label], Alignment()(label, logits), name="captcha")
model.compile(keras.optimizers.SGD(0.02))

images = np.random.rand(21, 6, 16, 1).astype("float32")
data = tf.data.Dataset.from_tensor_slices((images, np.random.randint(1, 7, (21, 3), "int32")))
data = data.map(lambda x, y: {"image": tf.transpose(x, [1, 0, 2]), "label": y}).batch(8)
stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
results = model.fit(data, validation_data=data, epochs=2, callbacks=[stopping], verbose=0).history
results["predictions"] = keras.Model(image, logits).predict(images.transpose(0, 2, 1, 3), verbose=0)
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
