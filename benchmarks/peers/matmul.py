"""Prints the GFLOP/s of one core on 2048-square matrices, at its best over three seconds."""

import sys
import time
import timeit

import tensorflow as tf

tf.config.threading.set_intra_op_parallelism_threads(1)
matrix = tf.cast(tf.random.normal([2048, 2048]), sys.argv[1])
best, end = 1.0, time.monotonic() + 3
while time.monotonic() < end:
    best = min(best, timeit.timeit(lambda: matrix @ matrix, number=1))
print(2 * 2048**3 / best / 1e9)
