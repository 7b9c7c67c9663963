"""Padding to a size, and choosing sizes."""

import bisect
import itertools
import numbers
from collections import deque
from collections.abc import Mapping, Sequence


def pad_tokens(sizes: Sequence[int], num_tokens: int) -> int:
    """The smallest size that holds `num_tokens`, which is at most the largest."""
    return sizes[bisect.bisect_left(sizes, num_tokens)]


def decode_counts(sizes: Sequence[int], query_len: int, max_num_seqs: int) -> list[int]:
    """The request counts that get a decode graph, in rising order."""
    cap = min(max_num_seqs, sizes[-1] // query_len)
    return sorted({min(-(-size // query_len), cap) for size in sizes} - {0})


def pad_reqs(sizes: Sequence[int], query_len: int, max_num_seqs: int, num_reqs: int) -> int:
    """The smallest of `decode_counts` that holds `num_reqs`, which is at most the largest."""
    # ceil(size / q) >= n exactly when size > (n - 1) * q, so no table per query length is needed.
    size = sizes[bisect.bisect_right(sizes, (num_reqs - 1) * query_len)]
    return min(-(-size // query_len), max_num_seqs, sizes[-1] // query_len)


def best_sizes(traffic: Mapping[int, int], n: int) -> list[int]:
    """The at most `n` sizes that hold every batch with the least padding, in rising order.

    `traffic` maps a token count to how often it was seen. The result is exact, in time
    proportional to `n` times the number of distinct counts.
    """
    if not isinstance(n, numbers.Integral) or n < 1:
        raise ValueError(f"n must be a whole number, at least 1; got {n!r}")
    for num_tokens, times in traffic.items():
        if num_tokens < 0 or times < 0:
            raise ValueError(
                f"traffic must map token counts to times seen, neither negative; got {num_tokens}: {times}"
            )
    counts = sorted(int(num_tokens) for num_tokens, times in traffic.items() if num_tokens and times)
    if len(counts) <= n:
        return counts

    # A best size is always a count that was seen. cost[j] is the fewest padded tokens in which the
    # sizes placed so far hold the first j counts, and seen[j] is the number of those batches.
    seen = [0, *itertools.accumulate(int(traffic[count]) for count in counts)]
    cost = {0: 0}
    starts = []
    for placed in range(1, n + 1):
        cost, start = _add_size(counts, seen, cost, range(placed, len(counts) - n + placed + 1))
        starts.append(start)

    sizes, end = [], len(counts)
    for placed in range(n, 0, -1):
        sizes.append(counts[end - 1])
        end = starts[placed - 1][end - placed]
    return sizes[::-1]


def _add_size(
    counts: list[int], seen: list[int], cost: dict[int, int], ends: range
) -> tuple[dict[int, int], list[int]]:
    """For each end j, the least `cost[i] + counts[j - 1] * (seen[j] - seen[i])` over i < j, and that i.

    The best i lies on the lower convex hull of the points (seen[i], cost[i]), and only moves right as j grows.
    """
    hull: deque[tuple[int, int, int]] = deque()
    new_cost, starts = {}, []
    for j in ends:
        if j - 1 in cost:
            x, y = seen[j - 1], cost[j - 1]
            while len(hull) > 1:
                (x0, y0, _), (x1, y1, _) = hull[-2], hull[-1]
                if (y1 - y0) * (x - x1) < (y - y1) * (x1 - x0):
                    break
                hull.pop()
            hull.append((x, y, j - 1))
        size = counts[j - 1]
        while len(hull) > 1 and hull[1][1] - hull[0][1] <= size * (hull[1][0] - hull[0][0]):
            hull.popleft()
        x, y, i = hull[0]
        new_cost[j] = y + size * (seen[j] - x)
        starts.append(i)
    return new_cost, starts
