"""Indexing 10,000 photographs from tar shards and from Parquet, against their folder.

python jobs/benchmarks/containers.py
"""

import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
from commands import index
from datasets import DATA, WORK

COPIES = 10


def written(root):
    """corel1k's files ten times over. Parquet has one row group, which is the worst case."""
    shutil.rmtree(root, ignore_errors=True)
    (root / "tars").mkdir(parents=True)
    for copy in range(COPIES):
        shutil.copytree(DATA / "corel1k" / "images", folder := root / "folder" / str(copy))
        with tarfile.open(root / "tars" / f"{copy}.tar", "w") as archive:
            archive.add(folder, str(copy))
    files = sorted((root / "folder").glob("*/*"))
    images = [{"bytes": f.read_bytes(), "path": f"{f.parent.name}/{f.name}"} for f in files]
    pq.write_table(pa.table({"image": images}), root / "one.parquet")
    pq.write_table(pa.table({"image": images}), root / "hub.parquet", row_group_size=100)
    return "folder", "tars", "hub.parquet", "one.parquet", "folder"


def main():
    root, options = WORK / "containers", ("--measure", "colour", "--workers", 2)
    runs = [(name, index(root / name, *options)[0]) for name in written(root)]
    usual = (runs[0][1].seconds + runs[-1][1].seconds) / 2
    for name, done in runs:
        memory = f"client {done.client} MiB, worker {done.worker} MiB"
        print(f"{name}: {done.seconds:.1f} s, {done.seconds / usual:.2f}×; {memory}")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
