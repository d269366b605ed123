"""Who holds each page or state slot, and which prefix it stands for."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Pool:
    """Numbered places. One that nothing will write again may be published under a key.

    It can then be shared, and once nobody holds it, it idles until its room is needed.
    """

    def __init__(self, size: int, most_idle: int) -> None:
        self._size, self._most_idle = size, most_idle
        self.clear()

    def clear(self) -> None:
        """Free every place, and forget every prefix."""
        self._issued = 0  # no place from this one on has been taken
        self._returned: list[int] = []
        self._holders: dict[int, int] = {}
        self._published: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first

    @property
    def free(self) -> int:
        return self._size - len(self._holders)

    def __contains__(self, key: bytes) -> bool:
        return key in self._published

    def share(self, keys: Iterable[bytes]) -> tuple[int, ...]:
        """Hold the places that are published under these keys, up to the first that is not."""
        places = []
        for key in keys:
            if (place := self._published.get(key)) is None:
                break
            self._idle.pop(place, None)
            self._holders[place] = self._holders.get(place, 0) + 1
            places.append(place)
        return tuple(places)

    def publish(self, place: int, key: bytes) -> None:
        """Offer a held place."""
        if key not in self._published:
            self._published[key], self._keys[place] = place, key

    def demote(self, key: bytes) -> None:
        """Make what idles under this key the next to go."""
        if (place := self._published.get(key, -1)) in self._idle:
            self._idle.move_to_end(place, last=False)

    def give_back(self, places: Sequence[int]) -> None:
        for place in reversed(places):  # a prefix is then evicted from its end
            self._holders[place] -= 1
            if self._holders[place] == 0:
                del self._holders[place]
                if place in self._keys:
                    self._idle[place] = None
                else:
                    self._returned.append(place)
        while len(self._idle) > self._most_idle:
            self._evict()

    def _take(self, count: int) -> tuple[int, ...] | None:
        if count > self.free:
            return None
        while count > self._size - self._issued + len(self._returned):
            self._evict()
        fresh = range(self._issued, self._issued + max(count - len(self._returned), 0))
        self._provide(fresh.stop)
        self._issued = fresh.stop
        places = (*(self._returned.pop() for _ in range(count - len(fresh))), *fresh)
        self._holders |= dict.fromkeys(places, 1)
        return places

    def _provide(self, needed: int) -> None:
        """See that so many places have storage."""

    def _evict(self) -> None:
        place, _ = self._idle.popitem(last=False)
        del self._published[self._keys.pop(place)]
        self._returned.append(place)
