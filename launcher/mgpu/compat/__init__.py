"""Every private name of TensorFlow and Keras that mgpu uses, so that an upgrade has one place to check."""
