"""The models written plainly from their equations: the summed loss of a batch without padding, in float64."""

import numpy as np
import tensorflow as tf

from mgpu.layers.noise import at_site, normal

SMOOTHING = 0.1


def cross_entropy(logits, target):
    wanted = (1 - SMOOTHING) * np.eye(logits.shape[-1])[target] + SMOOTHING / logits.shape[-1]
    return -tf.reduce_sum(wanted * tf.nn.log_softmax(logits))


def nematus(w, fields):
    """One sentence pair, at transition depths 2 and 3."""
    source, target = fields["source"][:, 0], fields["target"][:, 0]

    def product(name, x):
        y = x @ w[f"{name}/kernel"] + w.get(f"{name}/bias", 0)
        mean, variance = tf.nn.moments(y, -1, keepdims=True)
        return (y - mean) / tf.sqrt(variance + 1e-5) * w[f"{name}/gain"] + w[f"{name}/offset"]

    def gru(name, h, x=None):
        gates, proposal = (
            0 if x is None else product(f"{name}.input_{part}", x) for part in ("gates", "proposal")
        )
        r, u = tf.split(tf.sigmoid(gates + product(f"{name}.state_gates", h)), 2, -1)
        return u * h + (1 - u) * tf.tanh(proposal + r * product(f"{name}.state_proposal", h))

    def encode(name, words):
        h = tf.zeros([1, 8], tf.float64)
        for word in words:
            h = gru(f"{name}.gru2", gru(f"{name}.gru1", h, w["source_embedding/rows"][word][None]))
            yield h

    forward, backward = (
        list(encode("encoder_forward", source)),
        list(encode("encoder_backward", source[::-1])),
    )
    context = tf.concat([tf.concat(forward, 0), tf.concat(backward[::-1], 0)], 1)
    s = tf.tanh(product("bridge.start", tf.reduce_mean(context, 0, keepdims=True)))
    table, y, total = w["target_embedding/rows"], tf.zeros([1, 6], tf.float64), 0
    for word in target:
        s = gru("decoder.gru1", s, y)
        hidden = tf.tanh(product("bridge.keys", context) + product("decoder.attention.query", s))
        c = tf.nn.softmax(tf.linalg.matvec(hidden, w["decoder/attention.v"]))[None] @ context
        s = gru("decoder.gru3", gru("decoder.gru2", s, c))
        o = tf.tanh(product("readout.word", y) + product("readout.state", s) + product("readout.context", c))
        total += cross_entropy(o @ tf.transpose(table) + w["softmax/bias"], word)
        y = table[word][None]
    return total


def lstm_lm(w, fields):
    previous, target = fields["previous"][:, 0], fields["target"][:, 0]
    x = tf.unstack(tf.gather(w["embedding/rows"], previous)[:, None])
    for name in ("lstm1", "lstm2"):
        x = lstm(w, name, x)
    return cross_entropy(
        tf.concat(x, 0) @ tf.transpose(w["output_projection/rows"]) + w["softmax/bias"], target
    )


def dense(w, name, x):
    return x @ w[f"{name}/kernel"] + w.get(f"{name}/bias", 0)


def lstm(w, name, inputs, c=None, h=None):
    parts = ("kernel", "steady_kernel", "recurrent_kernel")
    kernel = tf.concat([w[f"{name}/{part}"] for part in parts if f"{name}/{part}" in w], 0)
    if h is None:
        c = h = tf.zeros([len(inputs[0]), kernel.shape[1] // 4], tf.float64)
    outputs = []
    for x in inputs:
        i, g, f, o = tf.split(tf.concat([x, h], 1) @ kernel + w[f"{name}/bias"], 4, -1)
        c = tf.sigmoid(f + 1) * c + tf.sigmoid(i) * tf.tanh(g)
        outputs.append(h := tf.sigmoid(o) * tf.tanh(c))
    return outputs


def softmax_loss(w, hidden, target):
    logits = hidden @ tf.transpose(w["output_projection/rows"]) + w["softmax/bias"]
    return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(target, logits))


def chatbot_rnn(w, fields):
    def product(name, x, h):
        return x @ w[f"{name}_kernel"] + h @ w[f"{name}_recurrent_kernel"] + w[f"{name}_bias"]

    xs = tf.unstack(tf.gather(w["embedding/rows"], fields["previous"]))
    for name in ("gru1", "gru2"):
        h = tf.zeros_like(xs[0])
        for time, x in enumerate(xs):
            r, u = tf.split(tf.sigmoid(product(f"{name}/gates", x, h)), 2, -1)
            xs[time] = h = u * h + (1 - u) * tf.tanh(product(f"{name}/proposal", x, r * h))
    return softmax_loss(w, tf.stack(xs), fields["target"])


def deepspeech(w, fields):
    def clipped(number, x):
        return tf.clip_by_value(dense(w, f"layer{number}.dense", x), 0, 20)

    features = np.pad(fields["features"][fields["frames"]].astype(float), ((9, 9), (0, 0)))
    x = np.stack([features[time : time + 19].ravel() for time in range(len(features) - 18)])
    x = clipped(3, clipped(2, clipped(1, x)))
    logits = dense(w, "layer6.dense", clipped(5, tf.stack(lstm(w, "lstm", x[:, None]))))
    labels = tf.sparse.map_values(tf.subtract, tf.sparse.from_dense(fields["labels"].T + 1), 1)
    return tf.compat.v1.nn.ctc_loss(labels, logits, [len(logits)])[0]


def wavenet(w, fields):
    """With two stacks of dilations 1, 2 and 4."""

    def convolve(name, x, dilation):
        kernel = tf.reshape(w[f"{name}/kernel"], [2, x.shape[-1], -1])
        x = tf.pad(x, [[0, 0], [dilation, 0], [0, 0]])
        return tf.nn.convolution(x, kernel, dilations=dilation) + w[f"{name}/bias"]

    x, skips = convolve("entry.taps", np.eye(32)[fields["samples"].T], 1), 0
    for number, dilation in enumerate([1, 2, 4] * 2, 1):
        signal, gate = tf.split(convolve(f"block{number}.taps", x, dilation), 2, -1)
        z = tf.tanh(signal) * tf.sigmoid(gate)
        skips += dense(w, f"block{number}.skip", z)
        x += dense(w, f"block{number}.residual", z) if number < 6 else 0
    hidden = tf.nn.relu(dense(w, "head.dense", tf.nn.relu(skips)))
    return softmax_loss(w, hidden[:, 14:], fields["target"].T)


def musicvae_trio(w, fields, beta=0.1):
    """Bar by bar, without free bits, and with half of `max_beta` reached."""

    def encode(name, xs):
        return tf.concat([lstm(w, f"{name}.forward1", xs)[-1], lstm(w, f"{name}.backward1", xs[::-1])[-1]], 1)

    def stack(name, vector, xs):
        c1, h1, c2, h2 = tf.split(tf.tanh(dense(w, f"{name}.start", vector)), 4, 1)
        return lstm(w, f"{name}.lstm2", lstm(w, f"{name}.lstm1", xs, c1, h1), c2, h2)

    lines = [np.eye(size)[fields["tokens"][..., i]] for i, size in enumerate((90, 90, 512))]
    bars = [encode("bar_encoder", bar) for bar in np.split(np.concatenate(lines, -1), 16)]
    piece = encode("piece_encoder", bars)
    mean, deviation = dense(w, "latent.mean", piece), tf.nn.softplus(dense(w, "latent.deviation", piece))
    z = mean + deviation * tf.cast(normal(at_site(fields["noise"], "latent"), 4), tf.float64)
    total = beta * tf.reduce_sum((mean**2 + deviation**2 - 1) / 2 - tf.math.log(deviation))
    vectors = stack("conductor", z, np.zeros((16, len(z), 1)))
    for name, line in zip(("melody", "bass", "drums"), lines, strict=True):
        previous = np.split(np.concatenate([0 * line[:1], line[:-1]]), 16)
        for k, before, wanted in zip(vectors, previous, np.split(line, 16), strict=True):
            hidden = tf.stack(stack(name, k, [tf.concat([x, k], 1) for x in before]))
            total -= tf.reduce_sum(wanted * tf.nn.log_softmax(dense(w, f"{name}.output", hidden)))
    return total
