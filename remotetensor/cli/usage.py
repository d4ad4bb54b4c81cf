"""Turns a user's mistake into one message and an exit status."""

import argparse
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


class UsageError(Exception):
    """Something the user can put right. The message says how."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def exit_status(command: Callable[[], int]) -> int:
    try:
        return command()
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def first_line(error: Exception) -> str:
    """The gist of another library's error, to quote inside one of our messages."""
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__


def positive_int(text: str) -> int:
    # torch takes a thread count as a 32-bit integer, and no larger size is of any use.
    if text.isdecimal() and 0 < int(text) < 2**31:
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {2**31 - 1}, got {text!r}")


def positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
