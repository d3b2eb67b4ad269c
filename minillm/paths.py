"""A user may give one path or several, as strings or as Paths."""

import os
from collections.abc import Iterable

Place = str | os.PathLike[str]
Paths = Place | Iterable[Place]


def as_paths(places: Paths) -> tuple[str, ...]:
    return tuple(os.fsdecode(place) for place in ([places] if isinstance(places, str | os.PathLike) else places))
