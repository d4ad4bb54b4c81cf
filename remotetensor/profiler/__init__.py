"""Shows, or forbids, the calls that fall back to torch."""

from remotetensor.profiler.listening import (
    FallbackError,
    charge,
    is_listening,
    is_open,
    profile,
    record_fallback,
    record_native,
    record_transfer,
    strict,
    unobserved,
)
from remotetensor.profiler.report import Profile

__all__ = [
    "FallbackError",
    "Profile",
    "charge",
    "is_listening",
    "is_open",
    "profile",
    "record_fallback",
    "record_native",
    "record_transfer",
    "strict",
    "unobserved",
]
