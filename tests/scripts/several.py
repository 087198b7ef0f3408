"""Runs the named scripts one after another, to share one start-up. Each leaves its figures in `results`."""

import json
import runpy
import sys
from pathlib import Path

import keras
import numpy as np

for name in sys.argv[1:]:
    print(f"\nSCRIPT {name}", file=sys.stderr, flush=True)
    keras.backend.clear_session()
    keras.utils.set_random_seed(7)
    results = runpy.run_path(str(Path(__file__).with_name(f"{name}.py")))["results"]
    figures = {key: np.ravel(np.asarray(value, float)).tolist() for key, value in results.items()}
    print("\nRESULT", json.dumps({name: figures}))
