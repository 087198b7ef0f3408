"""Draws a model, its data and its training for each seed that is given, and prints the results.

Everything is stock Keras, without noise. Batches are padded, and weights start far from zero.
"""

import json
import random
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers, losses, metrics, optimizers

ROWS, LENGTH, WIDTH, WORDS = 17, 6, 4, 30


class Draw:
    def __init__(self, seed):
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        self.name, self.chance, self.numbers = f"draw{seed}", random.Random(seed), np.random.default_rng(seed)
        self.whole = self.maybe(0.3)
        """Whether it may have parts that need the whole batch or whole gradients."""
        self.inputs, self.x = [], []

    def maybe(self, probability=0.5):
        return self.chance.random() < probability

    def pick(self, *options):
        return self.chance.choice(options)

    def input(self, values, shape):
        self.x.append(values)
        self.inputs.append(keras.Input(shape, dtype=values.dtype.name))
        return self.inputs[-1]

    def padded(self, values):
        real = np.arange(LENGTH) < self.numbers.integers(1, LENGTH + 1, (ROWS, 1))
        real = real if self.maybe(0.7) else real[:, ::-1]
        return values * real.reshape(real.shape + (1,) * (values.ndim - 2))

    def sequence(self, table):
        if self.inputs and self.maybe(0.3):
            frames = self.padded(self.numbers.normal(size=(ROWS, LENGTH, 3))).astype("float32")
            return self.dense()(layers.Masking()(self.input(frames, (LENGTH, 3))))
        ids = self.padded(self.numbers.integers(1, WORDS, (ROWS, LENGTH))).astype("int32")
        return table(self.input(ids, (self.pick(LENGTH, None),)))

    def dense(self, units=WIDTH):
        extras = [{}, {}, {"kernel_regularizer": "l2"}, {"use_bias": False}, {"trainable": False}]
        if self.whole:
            extras += [{"activity_regularizer": "l2"}, {"kernel_constraint": "unit_norm"}]
        return layers.Dense(units, self.pick("tanh", "gelu", None), **self.pick(*extras))

    def recurrent(self, **options):
        kind = self.pick(layers.LSTM, layers.GRU, layers.SimpleRNN)
        if self.maybe(0.3):
            return layers.Bidirectional(kind(WIDTH // 2, **options))
        return kind(WIDTH, go_backwards=self.maybe(0.2), **options)

    def attend(self, x, other):
        causal = {"use_causal_mask": self.maybe(0.3)}
        kind = self.pick("heads", "heads", "groups", "dot", "additive")
        if kind == "heads":
            return layers.MultiHeadAttention(2, 2)(x, other, **causal)
        if kind == "groups":
            return layers.GroupQueryAttention(2, 2, 1)(x, other, **causal)
        return (layers.Attention() if kind == "dot" else layers.AdditiveAttention())([x, other], **causal)

    def normalise(self, x):
        kinds = [layers.LayerNormalization, layers.RMSNormalization, layers.UnitNormalization]
        kind = self.pick(*kinds, *[layers.BatchNormalization] * 3) if self.whole else self.pick(*kinds)
        return kind()(x) if kind is layers.UnitNormalization else kind(epsilon=0.1)(x)

    def transform(self, tensors, nested=False):
        """A new sequence from those so far."""
        x, other = tensors[-1], self.pick(*tensors)
        match self.pick(
            "attend", "attend", "dense", "recurrent", "normalise", "merge", "shared", "nest", "other"
        ):
            case "attend":
                y = self.attend(x, other)
                return self.pick(y, x + y, layers.Add()([x, y]))
            case "recurrent":
                return self.recurrent(return_sequences=True)(x)
            case "normalise":
                return self.normalise(x)
            case "merge":
                kind = self.pick(layers.Add, layers.Multiply, layers.Average, layers.Concatenate)
                return self.dense()(kind()([x, other]))
            case "shared":
                shared = self.dense() if self.maybe() else self.recurrent(return_sequences=True)
                return layers.Add()([shared(shared(x)), shared(other)])
            case "nest" if not nested:
                inner = [keras.Input((x.shape[1], WIDTH))]
                for _ in range(2):
                    inner.append(self.transform(inner, nested=True))
                return keras.Model(inner[0], inner[-1])(x)
            case "other":
                return self.pick(
                    layers.Dropout(0),
                    layers.Conv1D(WIDTH, 2, padding="causal", activation="tanh"),
                    layers.TimeDistributed(self.dense()),
                    keras.Sequential([self.dense(), layers.LayerNormalization(epsilon=0.1)]),
                )(x)
        return self.dense()(x)

    def head(self, x, index):
        """An output, with its targets, sample weights, loss and metric."""
        shape = (ROWS, LENGTH)
        if self.maybe():
            x, shape = self.pick(layers.GlobalAveragePooling1D(), self.recurrent())(x), (ROWS,)
        weights = self.numbers.uniform(0.5, 2, shape).astype("float32")
        reductions = ["sum_over_batch_size"] * 3 + ["sum"] + ["mean_with_sample_weight"] * self.whole
        options, name = {"reduction": self.pick(*reductions)}, f"output{index}"
        kind = self.pick("classes", "classes", "binary", "number")
        if kind == "classes":
            logits, ignored = self.maybe(), self.pick(None, None, 0)
            y = layers.Dense(self.pick(3, 1000), None if logits else "softmax", name=name)(x)
            loss = losses.SparseCategoricalCrossentropy(logits, ignored, **options)
            return y, self.numbers.integers(3, size=shape), weights, loss, "accuracy"
        targets = self.numbers.random((*shape, 1), "float32")
        if kind == "binary":
            y = layers.Dense(1, "sigmoid", name=name)(x)
            return (
                y,
                targets.round(),
                weights,
                losses.BinaryCrossentropy(**options),
                metrics.Precision(name="p"),
            )
        loss = self.pick(losses.MeanSquaredError, losses.Huber, losses.LogCosh)(**options)
        return layers.Dense(1, name=name)(x), targets, weights, loss, "mae"

    def optimizer(self):
        """A large epsilon keeps it from blowing up the rounding in a gradient that should be zero."""
        rate = self.pick(0.01, 0.01, optimizers.schedules.ExponentialDecay(0.01, 2, 0.5))
        extras = [{}, {"clipnorm": 0.3}, {"global_clipnorm": 0.5}, {"clipvalue": 0.1}, {"weight_decay": 0.5}]
        extras += [{"use_ema": True, "ema_momentum": 0.5}, *[{"gradient_accumulation_steps": 2}] * self.whole]
        options = self.pick(*extras)
        if self.maybe(0.2):
            return optimizers.SGD(
                rate,
                self.pick(0.0, 0.9),
                nesterov=self.maybe(),
                **options or {"clipvalue": 1},
            )
        names = ["Adam", "AdamW", "RMSprop", "Adagrad", "Adamax", "Nadam", "Adadelta", *["Lamb"] * self.whole]
        return getattr(optimizers, self.pick(*names))(rate, epsilon=0.01, **options)

    def callback(self, model):
        def shrink():
            for variable in model.trainable_weights:
                variable.assign(0.97 * variable)

        each_batch = self.pick(shrink, tf.function(shrink), model.get_weights)
        options = [
            callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: each_batch()),
            callbacks.LambdaCallback(on_epoch_end=lambda *_: shrink()),
            callbacks.EarlyStopping("loss", min_delta=1e6, restore_best_weights=True),
            callbacks.TerminateOnNaN(),
        ]
        if isinstance(model.optimizer._learning_rate, keras.Variable):
            options.append(callbacks.LearningRateScheduler(lambda _, rate: rate / 2))
        if model.optimizer.use_ema:
            options.append(callbacks.SwapEMAWeights(swap_on_epoch=True))
        return self.pick(*options)

    def train(self):
        table = layers.Embedding(self.pick(WORDS, 1000, 1000), WIDTH, mask_zero=self.maybe(0.85))
        tensors = [self.sequence(table) for _ in range(self.pick(1, 1, 2))]
        if len(tensors) > 1:
            tensors.append(self.attend(*tensors))
        for _ in range(self.pick(1, 2, 3)):
            tensors.append(self.transform(tensors))
        ends = [tensors[-1], *([self.pick(*tensors)] if self.maybe(0.3) else [])]
        heads = [self.head(x, index) for index, x in enumerate(ends)]
        outputs, y, weights, loss, metric = (list(x) if heads[1:] else x[0] for x in zip(*heads, strict=True))
        model = keras.Model(self.inputs, outputs, name=self.name)
        for variable in model.trainable_weights:
            variable.assign(variable + self.numbers.normal(0, 0.4, variable.shape))
        model.compile(
            self.optimizer(),
            loss,
            loss_weights=[0.5, 2.0] if heads[1:] else None,
            steps_per_execution=self.pick(1, 1, 1, 2),
            **{self.pick("metrics", "weighted_metrics"): metric if heads[1:] else [metric]},
        )
        history = model.fit(
            self.x,
            y,
            sample_weight=self.pick(None, weights),
            batch_size=self.pick(5, 6, 8),  # The last batch can have fewer rows than there are ranks.
            epochs=2,
            shuffle=False,
            validation_split=self.pick(0, 0.25),
            callbacks=[self.callback(model)],
            verbose=0,
        ).history
        weights = model.weights
        if isinstance(model.optimizer, optimizers.Lamb):
            # The gradient of attention's key bias is zero but for rounding, which Lamb scales to a full step.
            weights = [w for w in weights if not w.path.endswith("key/bias")]
        return history | {"weights": np.concatenate([w.numpy().ravel() for w in weights])}


for seed in map(int, sys.argv[1:]):
    figures = {key: np.asarray(x, float).tolist() for key, x in Draw(seed).train().items()}
    print("\nRESULT", json.dumps({f"draw{seed}": figures}), flush=True)
