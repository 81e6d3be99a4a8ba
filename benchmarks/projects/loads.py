"""The calls that every contender is sent."""

#: One task in this many writes down when it ran. It is prime, so that every tenant has its part in them.
MARK_EVERY = 23
AWAITED_SECONDS = 0.1


def calls(count, tenants=100, every=MARK_EVERY, body=0):
    extra = ("x" * body,) if body else ()
    return [(f"free-{number % tenants}", number % every == 0, *extra) for number in range(count)]
