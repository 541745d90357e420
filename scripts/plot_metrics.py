"""Draw columns of one or more metrics.csv files against the step."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="each run's metrics.csv")
    parser.add_argument("--columns", nargs="+", default=["train_loss"], help="one panel each")
    parser.add_argument("--names", nargs="+", help="for the legend (default: the runs' folders)")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the picture to write")
    options = parser.parse_args()
    figure = Figure(figsize=(3.2 * len(options.columns), 2.6), layout="constrained")
    panels = figure.subplots(1, len(options.columns), squeeze=False)[0]
    names = options.names or [path.parent.name for path in options.files]
    for path, name in zip(options.files, names, strict=True):
        table = np.genfromtxt(path, delimiter=",", names=True)
        for panel, column in zip(panels, options.columns, strict=True):
            rows = table[~np.isnan(table[column])]
            panel.plot(rows["step"], rows[column], label=name, linewidth=1)
            panel.set(title=column, xlabel="step")
    panels[0].legend()
    figure.savefig(options.output, dpi=100)
