"""Reads media files on threads ahead of their consumer, and attributes errors to rows."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from ..model.errors import RowError

MAX_READER_THREADS = 8


@contextmanager
def attribute_errors_to_row(row_index: int) -> Iterator[None]:
    """Re-raise the error of an invalid or unreadable file as a `RowError` for `row_index`."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise RowError(row_index, str(error)) from error


def prefetch_values[Value, Result](
    read_value: Callable[[Value], Result], items: Iterable[tuple[int, Value]]
) -> Iterator[tuple[int, Result]]:
    """Yield `(row_index, read_value(value))` for each `(row_index, value)` in order, while threads read ahead."""

    def read_item(row_index: int, value: Value) -> tuple[int, Result]:
        with attribute_errors_to_row(row_index):
            return row_index, read_value(value)

    thread_count = min(torch.get_num_threads(), MAX_READER_THREADS)
    futures: deque[Future[tuple[int, Result]]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            futures.append(executor.submit(read_item, *item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
