"""Times plenpy and depthy for `lightfield.py`, which runs this under their own interpreter.

Arguments: a .npy light field [row, column, y, x, channel], a directory for the results, the number
of repeats, and the calls to make.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from depthy.lightfield import epi_depth
from plenpy.lightfields import LightField

CALLS = {
    "plenpy_refocus": lambda views: LightField(views).get_refocus(np.linspace(-2, 2, 21)),
    "plenpy_depth": lambda views: LightField(views).get_disparity(epi_method="2.5d")[0],
    "depthy_depth": lambda views: epi_depth(views, lf_wid=1, primal_opt=True, perc_clip=1),
}


def main():
    source, directory, repeats, *names = sys.argv[1:]
    views = np.load(source).astype(np.float32) / 255
    seconds = {}
    for name in names:
        for _ in range(int(repeats)):
            copy = views.copy()
            started = time.perf_counter()
            result = CALLS[name](copy)
            seconds[name] = min(time.perf_counter() - started, seconds.get(name, np.inf))
        np.save(Path(directory) / f"{name}.npy", np.squeeze(np.asarray(result)))
    (Path(directory) / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
