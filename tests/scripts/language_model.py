import csv
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import callbacks, layers

WORDS = 1100
ids = np.random.randint(20, size=(60, 7)) * 57
folder = Path(tempfile.mkdtemp())
model = keras.Sequential(
    [
        keras.Input((6,), dtype="int32"),
        layers.Embedding(WORDS, 8),
        layers.LSTM(12, return_sequences=True),
        layers.LSTM(12, return_sequences=True),
        layers.Dense(WORDS, activation="softmax"),
    ],
    name="language_model",
)
model.compile(
    keras.optimizers.Adam(0.05, global_clipnorm=0.5), "sparse_categorical_crossentropy", metrics=["accuracy"]
)
sums = []
history = model.fit(
    ids[:49, :-1],
    ids[:49, 1:],
    batch_size=16,
    epochs=8,
    validation_data=(ids[49:, :-1], ids[49:, 1:]),
    callbacks=[
        callbacks.EarlyStopping(patience=2, min_delta=1.0, restore_best_weights=True),
        callbacks.ReduceLROnPlateau(patience=1, min_delta=1.0),
        callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
        callbacks.CSVLogger(folder / "log.csv", append=True),
        callbacks.TensorBoard(folder / "board"),
        callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: sums.append(np.abs(model.get_weights()[-1]).mean())
        ),
    ],
    verbose=0,
)
assert len(history.epoch) < 8
again = model.fit(ids[:32, :-1], ids[:32, 1:], batch_size=16, verbose=0)
best = keras.models.load_model(folder / "best.keras")
resumed = best.fit(ids[:32, :-1], ids[:32, 1:], batch_size=16, epochs=2, verbose=0)
with (folder / "log.csv").open() as log:
    logged = [row["val_loss"] for row in csv.DictReader(log)]
results = history.history | {
    "biases": sums,
    "again": again.history["loss"],
    "resumed": resumed.history["loss"],
    "logged": logged,
    "event files": len(list(folder.glob("board/*/events*"))),
    "evaluated": model.evaluate(ids[:, :-1], ids[:, 1:], verbose=0),
    "moment": np.abs(model.optimizer.variables[-3].numpy()).sum() * 1e3,
}
