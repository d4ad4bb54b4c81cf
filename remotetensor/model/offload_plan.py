"""Chooses the weights that stay on the device.

A model uses its weights in a cycle, where the least recently used is the next one needed. So there
is no eviction: as many bytes as possible stay for good, and the rest pass through a small window.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from remotetensor.backend.sizes import format_size

# Prefetching takes a second place in the window from the weights that could stay. It is worth that
# only while a pass moves at most this multiple of the bytes that do not fit.
_MOST_TRAFFIC = 1.25


class BudgetError(torch.OutOfMemoryError, ValueError):
    """A device cannot hold the weights of even one operation."""

    needed = 0
    """The least budget that would do, in bytes."""


class Item(NamedTuple):
    name: str
    size: int
    must_stay: bool


def least_budget(items: Sequence[Item]) -> int:
    largest = max((item.size for item in items if not item.must_stay), default=0)
    return sum(item.size for item in items if item.must_stay) + largest


def plan(items: Sequence[Item], budget: int, device: str, prefetch: bool) -> tuple[set[str], int]:
    """The names of the weights to stream, and the bytes that are left for them."""
    excess = sum(item.size for item in items) - budget
    if excess <= 0:
        return set(), 0
    if budget < least_budget(items):
        error = BudgetError(_explain(items, budget, device))
        error.needed = least_budget(items)
        raise error
    movable = sorted((item for item in items if not item.must_stay), key=lambda item: -item.size)
    room = budget - sum(item.size for item in items if item.must_stay)
    streamed = prefetch and _least_streamed(movable, room, places=2)
    if not streamed or _size(streamed) > _MOST_TRAFFIC * excess:
        streamed = _least_streamed(movable, room, places=1)
    return {item.name for item in streamed}, _size(streamed) - excess


def _size(items: Sequence[Item]) -> int:
    return sum(item.size for item in items)


def _least_streamed(largest_first: Sequence[Item], room: int, places: int) -> list[Item]:
    """Keeping the largest weights narrows the window. Each number of them is tried."""
    choices = []
    for kept, item in enumerate(largest_first):
        is_new_size = kept == 0 or item.size < largest_first[kept - 1].size
        if is_new_size and room >= places * item.size:
            choices.append(_left_over(largest_first[kept:], room - places * item.size))
        room -= item.size
    return min(choices, key=_size, default=[])


def _left_over(items: Sequence[Item], room: int) -> list[Item]:
    left = []
    for item in items:
        if item.size <= room:
            room -= item.size
        else:
            left.append(item)
    return left


def _explain(items: Sequence[Item], budget: int, device: str) -> str:
    movable = [item for item in items if not item.must_stay]
    largest = max(movable or items, key=lambda item: item.size)
    needed = least_budget(items)
    return (
        f"{largest.name} takes {format_size(largest.size)} ({largest.size} bytes), and with the "
        f"vectors, buffers and trainable weights that must stay on {device} the model needs room "
        f"for {format_size(needed)} ({needed} bytes). It has {format_size(budget)}"
    )
