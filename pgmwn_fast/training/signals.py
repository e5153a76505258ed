"""Holds back Ctrl-C and SIGTERM until the state is whole and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held_signals(enabled: bool) -> Iterator[list[int]]:
    """Yields a list that gets the first signal, which takes effect when the block ends. A second does at once."""
    held: list[int] = []
    can_hold = enabled and threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if can_hold else []
    handlers = {number: signal.getsignal(number) for number in numbers}
    handlers = {
        number: handler for number, handler in handlers.items() if handler not in (signal.SIG_IGN, None)
    }

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, frame: object) -> None:
        held.append(number)
        restore()

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield held
    finally:
        restore()
    if held:
        signal.raise_signal(held[0])
        raise KeyboardInterrupt  # the signal did not end the process, as in a container's first one
