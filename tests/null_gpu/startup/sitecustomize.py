"""Python imports this as it starts. It brings in the modules that supply what kernels would compute."""

import importlib
import os

for name in os.environ.get("NULL_GPU_SUPPLIES", "").split():
    importlib.import_module(name)
