"""Arithmetic on stretches of time, each a pair of its beginning and its end."""


def merged(spans):
    result = []
    for began, until in sorted(span for span in spans if span[0] < span[1]):
        if result and began <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], until))
        else:
            result.append((began, until))
    return result


def without(spans, holes):
    """``holes`` must have been merged."""
    for began, until in spans:
        for hole_began, hole_until in holes:
            if hole_began < until and hole_until > began:
                if hole_began > began:
                    yield began, hole_began
                began = hole_until
        if began < until:
            yield began, until


def covered(spans, times):
    """Where at least that many of them overlap."""
    edges = sorted(edge for began, until in spans if began < until for edge in ((began, 1), (until, -1)))
    result, count, since = [], 0, None
    for at, change in edges:
        count += change
        if change > 0 and count == times:
            since = at
        elif change < 0 and count == times - 1:
            result.append((since, at))
    return merged(result)


def length(spans):
    return sum(until - began for began, until in spans)
