"""A thread pool for per-view work in libraries that release the GIL."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

MAX_THREAD_COUNT = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `function` of each item, in order. An exception cancels the items not yet started."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREAD_COUNT)) as pool:
        return list(pool.map(function, items))
