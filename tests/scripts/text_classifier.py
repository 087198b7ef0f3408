import keras
import numpy as np
import tensorflow as tf
from keras import layers

words = [f"w{i}" for i in range(60)]
texts = [" ".join(np.random.choice(words, np.random.randint(2, 9))) for _ in range(45)]
labels = np.random.randint(2, size=45)
data = tf.data.Dataset.from_tensor_slices((texts, labels))
vectorize = layers.TextVectorization(1200)
vectorize.adapt(texts)

text = keras.Input((), dtype="string")
x = layers.Embedding(1200, 8, mask_zero=True)(vectorize(text))
x = layers.Bidirectional(layers.LSTM(6, return_sequences=True))(x)
x = layers.GRU(5, go_backwards=True)(x)
x = layers.Dense(6, "tanh", kernel_regularizer=keras.regularizers.L1L2(0.001, 0.01))(x)
model = keras.Model(text, layers.Dense(1, "sigmoid")(x), name="text_classifier")
model.compile(
    keras.optimizers.RMSprop(0.01), "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC()]
)
history = model.fit(data.take(33).batch(16), epochs=3, validation_data=data.skip(33).batch(7), verbose=2)
results = history.history | {"predictions": model.predict(tf.constant(texts[:3]), verbose=0)}
