"""Making this process the sole user of its device, before and just after TensorFlow is imported."""

import os
import platform
from importlib import metadata
from pathlib import Path

import psutil

from mgpu.errors import InputError
from mgpu.files import cache_path
from mgpu.units import MIB
from mgpu.worker.job import Device

_PROGRAMS = "MGPU_PROGRAMS"


def fast_kernels() -> dict[str, str]:
    """Left alone, TensorFlow uses oneDNN only on x86 processors with instructions for neural networks.

    On a Zen 3, its other kernels take twice as long for a large product, and 7 to 12 times for a recurrence's
    gradient.
    """
    name = "TF_ENABLE_ONEDNN_OPTS"
    return {name: os.environ.get(name, "1")} if platform.machine() == "x86_64" else {}


def program_folder() -> Path | None:
    """Where XLA keeps this process's compiled programs, if it keeps them."""
    return Path(folder) if (folder := os.environ.get(_PROGRAMS)) else None


def _compiler_settings(device: Device) -> dict[str, str]:
    """XLA's flags for a GPU. The user's own come last, and so win."""
    own = {name: os.environ.get(name, "") for name in ("XLA_FLAGS", "TF_XLA_FLAGS")}
    compiler = next(iter(metadata.distributions(name="nvidia-cuda-nvcc-cu12")), None)
    # Left alone, TensorFlow prefers the system's ptxas, and that of CUDA 13 cannot compile for a V100.
    flags = _flag("xla_gpu_cuda_data_dir", compiler.locate_file("nvidia/cuda_nvcc")) if compiler else ""
    # With this file, XLA compiles a kernel once for all of a rank's programs. mpirun removes the folder.
    if os.path.isdir(scratch := os.environ.get("OMPI_FILE_LOCATION", "")):
        flags += f" {_flag('xla_gpu_kernel_cache_file', Path(scratch, 'kernels'))}"
    # TensorFlow finds a program by its content alone, so all else that shapes the code names the folder.
    versions = metadata.version("tensorflow"), compiler.version if compiler else None
    folder = cache_path("programs", device.kind, versions, own)
    folder.mkdir(exist_ok=True)
    return {
        "XLA_FLAGS": f"{flags} {own['XLA_FLAGS']}",
        "TF_XLA_FLAGS": f"{_flag('tf_xla_persistent_cache_directory', folder)} "
        f"--tf_xla_persistent_cache_device_types=GPU {own['TF_XLA_FLAGS']}",
        _PROGRAMS: str(folder),
    }


def _flag(name: str, path: object) -> str:
    """XLA splits its flags at spaces, except between double quotes, where a backslash escapes."""
    text = str(path).replace("\\", "\\\\").replace('"', '\\"')
    return f'--{name}="{text}"'


def environment(device: Device) -> dict[str, str]:
    """What TensorFlow, CUDA and the BLAS libraries read once, as they load."""
    settings = fast_kernels() | {
        "CUDA_VISIBLE_DEVICES": device.gpu or "",
        "KERAS_BACKEND": "tensorflow",
        "OMP_NUM_THREADS": str(device.threads),
        "OPENBLAS_NUM_THREADS": str(device.threads),
    }
    if device.gpu:
        settings |= _compiler_settings(device)
    else:  # The GPU's allocator, which on CPU too enforces a limit and reports its peak.
        settings["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
        settings["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = str(device.memory // MIB)
    return settings


def set_up_device(device: Device) -> None:
    os.environ.update(environment(device))
    os.sched_setaffinity(0, device.cores)

    import tensorflow as tf

    tf.debugging.disable_traceback_filtering()  # It slows tracing, and tracebacks go to a log.
    tf.config.threading.set_intra_op_parallelism_threads(device.threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    # Grappler takes seconds at start-up and gains nothing here, and it reorders what the planner counted.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    tf.config.experimental.enable_tensor_float_32_execution(False)
    if device.gpu:
        found = tf.config.list_physical_devices("GPU")
        if not found:
            raise InputError(
                f"TensorFlow cannot use GPU {device.gpu}. Install the CUDA libraries with "
                "`pip install '.[cuda]'` in mgpu's folder, or train on the CPU with --cpus N."
            )
        limit = tf.config.LogicalDeviceConfiguration(memory_limit=device.memory // MIB)
        tf.config.set_logical_device_configuration(found[0], [limit])


def reserve(device: Device) -> None:
    """Makes a CPU's allocator take its memory as one region, as on a GPU. Pages cost nothing until touched.

    Left alone it would grow in separate regions, none of them large enough for a large tensor.
    """
    import tensorflow as tf

    if not device.gpu:
        region = min(device.memory, psutil.virtual_memory().total * 9 // 10)
        tf.raw_ops.Empty(shape=[region // MIB - 4, MIB // 4], dtype=tf.float32)
        tf.config.experimental.reset_memory_stats("CPU:0")
