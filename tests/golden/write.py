"""Write the golden answers of new builds: `python -m tests.golden.write [CASE ...]`.

Run it only after changing a method on purpose. The answers of an old store or model are written
once, when its fixture is added, and are never replaced. The one exception is a format that is not
yet released: if remaking its fixture changes its answers, delete them and run this.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.golden.cases import CASES, OLD_CASES, run, saved_answers_path


def write(cases):
    for case in cases:
        path = saved_answers_path(case)
        if case in OLD_CASES and path.exists():
            continue
        with tempfile.TemporaryDirectory() as folder:
            answers = run(case, Path(folder))
        path.parent.mkdir(exist_ok=True)
        np.savez_compressed(path, **answers)
        print(f"wrote {path}")


if __name__ == "__main__":
    write(sys.argv[1:] or CASES)
