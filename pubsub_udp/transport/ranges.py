"""Keeps a set of integers as sorted ranges."""

from bisect import bisect_left, bisect_right


class RangeSet:
    __slots__ = ("ends", "starts")

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []  # excluded

    def __len__(self) -> int:
        """Return the number of ranges."""
        return len(self.starts)

    def __contains__(self, value: int) -> bool:
        position = bisect_right(self.starts, value)
        return position > 0 and value < self.ends[position - 1]

    def add(self, start: int, end: int) -> int:
        """Add the integers from `start` up to `end`, and return how many of them were new."""
        starts, ends = self.starts, self.ends
        if ends and start == ends[-1]:
            ends[-1] = end
            return end - start
        if not ends or start > ends[-1]:
            starts.append(start)
            ends.append(end)
            return end - start
        low, high = bisect_left(ends, start), bisect_right(starts, end)
        known = 0
        if low < high:
            known = sum(ends[low:high]) - sum(starts[low:high])
            start, end = min(start, starts[low]), max(end, ends[high - 1])
        starts[low:high] = [start]
        ends[low:high] = [end]
        return end - start - known

    def drop_lowest(self) -> int:
        """Forget the lowest range, and return its end."""
        del self.starts[0]
        return self.ends.pop(0)
