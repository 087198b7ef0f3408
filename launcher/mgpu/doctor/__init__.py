"""The checks of `mgpu doctor`, and its build of Horovod."""
