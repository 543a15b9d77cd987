"""Logging. Lines are written by a thread, so a slow or full stderr never stops the daemon."""

import logging
import logging.handlers
import queue
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog

_MAX_WAITING_LINES = 10_000


class _Handoff(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):  # nobody reads stderr; losing lines beats growing for ever
            super().enqueue(record)


@contextmanager
def logging_to_stderr(level: int = logging.INFO) -> Iterator[None]:
    lines: queue.Queue[logging.LogRecord] = queue.Queue(_MAX_WAITING_LINES)
    writer = logging.handlers.QueueListener(lines, logging.StreamHandler(sys.stderr))
    logger = logging.Logger("mirrord", level)
    logger.addHandler(_Handoff(lines))
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%Y-%m-%dT%H:%M:%SZ", utc=True),
            # The default formatter prints local variables, and so tokens.
            structlog.dev.ConsoleRenderer(
                colors=False,
                pad_event_to=0,
                sort_keys=False,
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: logger,
    )
    writer.start()
    try:
        yield
    finally:
        if not lines.full():
            writer.stop()
