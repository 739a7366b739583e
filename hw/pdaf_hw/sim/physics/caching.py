"""Per-instance caches of rendered planes."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakMethod

Result = TypeVar("Result")


def cache_method(method: Callable[..., Result], max_size: int | None) -> Callable[..., Result]:
    """Return an LRU cache of the bound `method`, for its instance to store.

    The cache refers to the instance weakly. A reference cycle would keep hundreds of megabytes of
    each replaced scene until the next full garbage collection.
    """
    reference: Any = WeakMethod(method)

    @lru_cache(max_size)
    def call_method(*arguments: Hashable) -> Result:
        result: Result = reference()(*arguments)
        return result

    return call_method
