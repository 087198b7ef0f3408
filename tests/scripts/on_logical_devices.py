"""`several.py` in plain TensorFlow, where a strategy finds as many devices as the first argument says."""

import functools
import runpy
import sys
from pathlib import Path

import tensorflow as tf

parts = [tf.config.LogicalDeviceConfiguration()] * int(sys.argv.pop(1))
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
devices = tf.config.list_logical_devices("CPU")
tf.distribute.MirroredStrategy.__init__ = functools.partialmethod(
    tf.distribute.MirroredStrategy.__init__, devices
)
runpy.run_path(str(Path(__file__).with_name("several.py")))
