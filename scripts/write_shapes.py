"""Write generated shapes as <class>/<class>_<n>.xyz, with a part label in the last column."""

import argparse
from pathlib import Path

import numpy as np

from point2vec.data import generated

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1, help="shapes a class (default: 1)")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    for name in generated.PARTS:
        (options.folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(options.count):
            rows = np.column_stack(generated.generate(name, 4096, random))
            np.savetxt(options.folder / name / f"{name}_{index}.xyz", rows, "%.4f %.4f %.4f %d")
