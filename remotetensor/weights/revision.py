"""Tells this code from another release's, for caches that outlive an upgrade."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def revision() -> str:
    """Of the code that decides which operators a call on a wrapped weight is compiled to."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
