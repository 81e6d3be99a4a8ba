"""Reading what people type, and showing what they sent."""

from __future__ import annotations

import difflib
import hashlib
import math
import re
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta, timezone

from .errors import ConfigurationError

Duration = float | timedelta | str

LONGEST_DURATION = timedelta(days=3660).total_seconds()

#: The seconds in each unit of time.
UNITS = {
    name: length
    for length, names in {
        0.001: "ms millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_AMOUNT = re.compile(rf"({NUMBER})\s*([a-z]+)\s*")


def plain(word: object) -> str:
    """The form in which two spellings that differ only in case or spacing are equal."""
    return re.sub(r"[\s_-]+", "", str(word)).casefold()


def brief(value: object) -> str:
    """A repr that is short enough for an error message."""
    text = repr(value[:80] if isinstance(value, str) else value)
    return text if len(text) <= 72 else text[:69] + "..."


def suggestion(word: object, choices: Iterable[str]) -> str:
    by_plain = {plain(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(plain(word)[:100], by_plain, n=1)
    if nearest:
        return f"Did you mean {by_plain[nearest[0]]!r}?"
    if not by_plain:
        return "There are none."
    return "The choices are " + ", ".join(map(repr, sorted(by_plain.values())[:20])) + "."


def match(word: object, choices: Iterable[str]) -> str | None:
    wanted = plain(word)
    return next((choice for choice in choices if plain(choice) == wanted), None)


def choose(what: str, word: object, choices: Iterable[str], error: type[Exception] = ConfigurationError) -> str:
    """The choice that ``word`` spells, or an error that names the nearest one."""
    options = list(choices)
    found = word if isinstance(word, str) and word in options else match(word, options)
    if found is None:
        raise error(f"{what}: {brief(word)} is unknown. {suggestion(word, options)}")
    return found


def number(what: str, value: object, least: float, most: float) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not least <= result <= most:
        raise ConfigurationError(f"{what} must be a number from {least:g} to {most:g}, not {brief(value)}.")
    return result


def whole_number(what: str, value: object, least: int = 1) -> int:
    result = number(what, value, least, 1e12)
    if not result.is_integer():
        raise ConfigurationError(f"{what} must be a whole number, not {brief(value)}.")
    return int(result)


def duration_of(value: object) -> float | None:
    """The seconds in a number, a timedelta, or text such as "90", "30s" or "1h 30m". None for anything else."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and len(value) < 100 and not _AMOUNT.sub("", text := value.strip().lower()):
        amounts = _AMOUNT.findall(text)
        if amounts and all(unit in UNITS for _, unit in amounts):
            return sum(float(amount) * UNITS[unit] for amount, unit in amounts)
    try:
        return None if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None


def seconds(what: str, value: object, least: float = 0) -> float:
    amount = duration_of(value)
    if amount is None or not least <= amount <= LONGEST_DURATION:
        raise ConfigurationError(
            f"{what} must be a time such as 90, 30s, 5m, 2h or 1d, from {least:g} s to 10 years, not {brief(value)}."
        )
    return amount


def point_in_time(what: str, value: object, now: float) -> float:
    """The Unix time of a date or a datetime, of either as ISO text, or of a duration before ``now``.

    Dates and text are in UTC, unless they name an offset.
    """
    if isinstance(value, str) and re.match(r"\s*\d{4}-", value):
        try:
            given = datetime.fromisoformat(value.strip().upper().replace("Z", "+00:00"))
        except ValueError:
            raise ConfigurationError(f"{what} must be a date such as 2027-01-31, not {brief(value)}.") from None
        value = given if given.tzinfo else given.replace(tzinfo=timezone.utc)
    if isinstance(value, date):
        return (value if isinstance(value, datetime) else datetime.combine(value, time(), timezone.utc)).timestamp()
    return now - seconds(what, value)


def size(what: str, value: object) -> int:
    """Bytes, as a number or as text such as "64 MiB". A unit means what it does in Redis's configuration."""
    found = re.fullmatch(rf"({NUMBER})\s*([kmg])(i?b)?", value.strip().lower()) if isinstance(value, str) else None
    if found:
        value = int(number(what, found[1], 0, 1e6) * (1024 if found[3] else 1000) ** ("kmg".index(found[2]) + 1))
    return whole_number(what, value, least=0)


def flag(what: str, value: object) -> bool:
    return choose(what, value, ["true", "yes", "on", "1", "false", "no", "off", "0"]) in ("true", "yes", "on", "1")


def printable(text: object) -> str:
    """Text with its control characters spelt out, so that it cannot steer a terminal or forge a log line."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


def shorten(secret: str) -> str:
    """Enough of a group's key to recognise it, and too little to use it."""
    visible = min(len(secret) // 4, 4)
    return f"{printable(secret[:visible])}…{hashlib.sha256(secret.encode()).hexdigest()[:6]}"


def span(duration: float) -> str:
    """Seconds, in the unit that a person would say."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if duration >= 2 * length:
            return f"{duration / length:.0f} {unit}"
    return f"{duration:.0f} s" if duration >= 10 else f"{duration:.1f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
