"""Shows where the time goes, and shows or forbids the calls that fall back to torch."""

from remotetensor.profiler.listening import (
    FallbackError,
    charge,
    falling_back,
    is_listening,
    is_open,
    profile,
    record_native,
    record_steps,
    record_transfer,
    strict,
    unobserved,
)
from remotetensor.profiler.report import Profile
from remotetensor.profiler.timing import coming_from, timed

__all__ = [
    "FallbackError",
    "Profile",
    "charge",
    "coming_from",
    "falling_back",
    "is_listening",
    "is_open",
    "profile",
    "record_native",
    "record_steps",
    "record_transfer",
    "strict",
    "timed",
    "unobserved",
]
