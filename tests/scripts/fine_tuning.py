import keras
import numpy as np
from keras import layers

x, y = np.random.rand(36, 8, 8, 3).astype("float32"), keras.utils.to_categorical(np.arange(36) % 3)
base = keras.Sequential(
    [keras.Input((8, 8, 3)), layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU()]
)
base.trainable = False
scale = layers.Normalization()
scale.adapt(x)
inputs = keras.Input((8, 8, 3))
features = layers.GlobalAveragePooling2D()(base(scale(inputs), training=False))
model = keras.Model(inputs, layers.Dense(3, "softmax")(features), name="fine_tuning")

model.compile(keras.optimizers.AdamW(0.02, use_ema=True), "categorical_crossentropy", metrics=["accuracy"])
results = model.fit(x, y, batch_size=12, epochs=2, verbose=0).history
results["frozen"] = base.get_weights()[0]

base.trainable = True
model.compile(keras.optimizers.SGD(0.05, clipnorm=0.1), "categorical_crossentropy")
results["thawed loss"] = model.fit(x, y, batch_size=12, epochs=2, verbose=0).history["loss"]
results["thawed"] = base.get_weights()[0]
