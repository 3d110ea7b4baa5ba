"""Which code is installed. The version alone does not tell two builds' kernels apart."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def kernels_digest() -> str:
    """A hash of the source of all the kernels."""
    files = sorted(Path(__file__).with_name("kernels").rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:12]
