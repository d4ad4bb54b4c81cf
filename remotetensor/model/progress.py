"""Shows on stderr how far long work has come, and nothing of work that ends soon."""

from time import monotonic

from rich.console import Console
from rich.progress import Progress as Bar

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 0.1, 15.0


class Progress:
    """A bar that erases itself in a terminal, and a line now and then in a log or a notebook."""

    def __init__(self) -> None:
        console = Console(stderr=True, force_jupyter=False, highlight=False)
        self._bar = Bar(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=1)
        wait = _QUIET_SECONDS if console.is_interactive else _SECONDS_BETWEEN_LINES
        self._due = monotonic() + wait

    def show(self, activity: str, fraction: float) -> None:
        if (now := monotonic()) < self._due:
            return
        if self._bar.console.is_interactive:
            self._due = now + _SECONDS_BETWEEN_FRAMES
            self._bar.start()
            self._bar.update(self._task, description=activity, completed=fraction, refresh=True)
        else:
            self._due = now + _SECONDS_BETWEEN_LINES
            self._bar.console.print(f"remotetensor: {activity.lower()}, {fraction:.0%}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
