"""Defines `Setting`, which parses and validates a value or a sweep, and helpers that format values in messages."""

import difflib
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any, Literal

from fasticl.errors import SettingsError

Value = bool | int | float | str
Kind = Literal["count", "pool", "span", "times", "real", "switch", "choice", "pattern", "text"]
MAX_CELLS = 1_000_000
MAX_NESTING = 16  # the deepest nesting of lists and tables that a file may have
_SWITCHES = {"on": True, "true": True, "yes": True, "1": True, "off": False, "false": False, "no": False, "0": False}


def option_name(name: str) -> str:
    """Returns the command-line option of a setting, such as `--noise-var` for `noise_var`."""
    return "--" + name.replace("_", "-")


def format_value(value: Any) -> str:
    """Formats a value as a user would type it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def normalise_name(text: str) -> str:
    """Returns a name in lower case, without surrounding spaces, and with full-width letters made plain."""
    return unicodedata.normalize("NFKC", text).strip().lower()


def format_settings(settings: Mapping[str, Any], names: Iterable[str] | None = None) -> str:
    """Formats settings as `name=value` pairs on one line. If `names` is given, only those settings are shown."""
    names = settings if names is None else names
    return " ".join(f"{name}={format_value(settings[name])}" for name in names if name in settings)


def pluralise(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def choice(name: str, given: Any, choices: tuple[str, ...]) -> str:
    """Returns the entry of `choices` that `given` names, or raises an error about the option `name`."""
    return Setting(name, "choice", "", choices=choices).one(given)


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest known word, or that lists all of them if none is near."""
    known = sorted(set(known))
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def reject_unknown(given: Iterable[str], known: Collection[str], complaint: str) -> None:
    """Raises `SettingsError` if a given name is not known.

    `complaint` is the start of a sentence that ends with the unknown name, such as 'There is no setting'.
    """
    for name in given:
        if name not in known:
            raise SettingsError(f"{complaint} '{name}'. {suggest(name, known)}")


def reject_deep_nesting(data: Any) -> None:
    """Raises `RecursionError` if lists and dictionaries are nested more than `MAX_NESTING` deep.

    A parser raises the same error on a far deeper file, so a caller can handle both cases together.
    """
    level = [data]
    for _ in range(MAX_NESTING):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise RecursionError


def as_list(given: Any) -> list[Any]:
    """Returns the items of a sequence or of comma-separated text. Any other value becomes a list of one item."""
    if isinstance(given, str):
        return given.split(",")
    return list(given) if isinstance(given, list | tuple | range) else [given]


def span_range(span: int | str) -> range:
    """Returns the sizes that a span covers. A span is one size, such as 8, or a range, such as '7-9'."""
    low, _, high = str(span).partition("-")
    return range(int(low), int(high or low) + 1)


def times_of(times: int | str) -> int:
    """Returns the count K of a value that is written K or 'log:K'."""
    return int(str(times).removeprefix("log:"))


def spaced_steps(times: int | str, steps: int) -> list[int]:
    """Returns K evenly spaced steps of a run, or K log-spaced steps for 'log:K'. The last is the final step.

    Steps that coincide are returned once.
    """
    count = times_of(times)
    if isinstance(times, str):
        return sorted({round(steps ** (i / (count - 1))) for i in range(count)})
    return sorted({-(-steps * (i + 1) // count) for i in range(count)})


@dataclass(frozen=True)
class Setting:
    """The definition of one setting: its name, its kind, its default and the values that it allows.

    The kinds are:

        count    an integer
        pool     an integer, or inf
        span     an integer, or an inclusive range such as 7-9
        times    a number of evenly spaced training steps, or of log-spaced ones as in log:20
        real     a floating-point number
        switch   on or off
        choice   one of `choices`
        pattern  several of `choices`, joined by +
        text     any text
    """

    name: str
    kind: Kind
    default: Value
    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False  # whether `low` itself is excluded
    open_high: bool = False  # whether `high` itself is excluded
    choices: tuple[str, ...] = ()
    infinite: bool = False  # whether a real may be inf or -inf
    optional: bool = False  # whether it may be None, which is the value "none" in a cell
    other_choices: str = ""  # a sentence about values beyond `choices`, for an error message

    def argument(self, value: Value) -> Any:
        """Converts a cell's value to the argument that the task's or model's constructor receives."""
        return None if self.optional and value == "none" else value

    def values(self, given: Any) -> tuple[Value, ...]:
        """Parses a value or a sweep, and returns its distinct values in order.

        `given` is a single value, a sequence, an array, or text such as '30,60', '15:180:15', '4:2048' or
        '1e-4:1e-2:x3'.
        """
        if hasattr(given, "tolist"):
            is_float32 = str(getattr(given, "dtype", "")).endswith("float32")
            given = [float(f"{x:.7g}") for x in given.reshape(-1).tolist()] if is_float32 else given.tolist()
        if isinstance(given, range) and given[MAX_CELLS:]:
            raise self._error(given, f"that is more than {MAX_CELLS:,} values. Use a larger step")
        if isinstance(given, str):
            found = [value for part in given.split(",") for value in self._parse_part(part.strip(), given)]
        elif isinstance(given, list | tuple | range):
            found = [value for part in given for value in self.values(part)]
        elif isinstance(given, bool | int | float) or (given is None and self.optional):
            found = self._parse_part(repr(given), given)
        else:
            raise self._error(given, "give a value, or a list of values")
        if not found:
            raise self._error(given, "give at least one value")
        return tuple(dict.fromkeys(found))

    def one(self, given: Any) -> Any:
        """Parses a single value, and refuses a sweep."""
        first, *others = self.values(given)
        if others:
            raise self._error(given, "give a single value")
        return first

    def _error(self, given: Any, reason: str) -> SettingsError:
        return SettingsError(f"{option_name(self.name)} {format_value(given) or repr(given)}: {reason}.")

    def _parse_part(self, text: str, given: Any) -> list[Value]:
        """Parses one comma-separated part of a sweep. `given` is the whole sweep, for error messages."""
        if not text:
            raise self._error(given, "a value is missing. Write a list like 30,60,120, with no spaces")
        if self.optional and normalise_name(text) == "none":
            return ["none"]
        if self.kind == "text":
            return [text]
        if self.kind == "switch":
            if normalise_name(text) not in _SWITCHES:
                raise self._error(text, "write on or off")
            return [_SWITCHES[normalise_name(text)]]
        if self.kind == "pattern":
            if not all(map(str.strip, text.split("+"))):
                raise self._error(text, f"a name is missing beside a +. Join names with +, as in {self.default}")
            return ["+".join(replace(self, kind="choice").one(part) for part in text.split("+"))]
        if self.kind == "choice":
            if normalise_name(text) not in self.choices:
                hint = f"{suggest(text, self.choices)} {self.other_choices}".strip()
                raise SettingsError(f"{option_name(self.name)} {text}: no such choice. {hint}")
            return [normalise_name(text)]
        return self._parse_numbers(text)

    def _parse_numbers(self, text: str) -> list[Value]:
        if self.kind == "pool" and normalise_name(text) in ("inf", "infinity", "∞"):
            return [math.inf]
        if self.infinite and normalise_name(text) in ("inf", "-inf"):
            return [float(normalise_name(text))]
        if self.kind == "times" and normalise_name(text).startswith("log:"):
            try:
                return [f"log:{replace(self, kind='count', low=2).one(text[4:])}"]
            except SettingsError:
                rule = f"K in log:K must be an integer of at least 2 and at most {self.high:,}, as in log:20"
                raise self._error(text, rule) from None
        if self.kind == "span" and re.fullmatch(r"\d+-\d+", text):
            low, high = (self._checked(self._parse_number(end)) for end in text.split("-"))
            if low > high:
                raise self._error(text, f"the span runs backwards. Write {high}-{low}")
            return [low if low == high else f"{low}-{high}"]
        return [
            self._checked(number) for number in (self._parse_range(text) if ":" in text else [self._parse_number(text)])
        ]

    def _parse_number(self, text: str) -> Decimal:
        """Parses a number as a `Decimal`, so that 0.1:0.3:0.1 ends on 0.3 and gives the same cells as a list."""
        try:
            number = Decimal(text.strip().removesuffix("°"))
        except InvalidOperation:
            raise self._error(text, "that is not a number") from None
        if not number.is_finite() or not math.isfinite(number):
            aside = " (inf may stand alone or in a list)" if self.kind == "pool" else ""
            raise self._error(text, f"give a finite number{aside}")
        return number

    def _parse_range(self, text: str) -> list[Decimal]:
        ends = text.split(":")
        factor = len(ends) == 3 and normalise_name(ends[2]).startswith(("x", "×", "*"))
        parts = [self._parse_number(part) for part in ([*ends[:2], ends[2].strip()[1:]] if factor else ends)]
        if len(parts) > 3:
            raise self._error(text, "a range is start:stop:step")
        start, stop = parts[:2]
        if start > stop:
            steps = [f"x{max(step, 1 / step):.6g}" if factor and step > 0 else f"{abs(step)}" for step in parts[2:]]
            raise self._error(text, f"the range runs backwards. Write {':'.join([ends[1], ends[0], *steps])}")
        self._checked(start)
        if len(parts) == 2:
            return self._doubling(text, start, stop)
        return self._geometric(text, *parts) if factor else self._arithmetic(text, *parts)

    def _doubling(self, text: str, start: Decimal, stop: Decimal) -> list[Decimal]:
        if self.kind == "real":
            raise self._error(text, f"only integer settings double, so this range needs a step, as in {text}:STEP")
        if start < 1:
            raise self._error(text, f"doubling must start from 1 or more. Give a step, as in {text}:1")
        return [start * 2**power for power in range(int(stop / start).bit_length())]

    def _geometric(self, text: str, start: Decimal, stop: Decimal, factor: Decimal) -> list[Decimal]:
        if start <= 0 or factor <= 1:
            raise self._error(text, "a geometric range must start above 0, with a factor above 1")
        count = int((stop / start).ln() / factor.ln() + Decimal("1e-9")) + 1
        if count > MAX_CELLS:
            raise self._error(text, f"that is more than {MAX_CELLS:,} values. Use a larger factor")
        return [start * factor**power for power in range(count)]

    def _arithmetic(self, text: str, start: Decimal, stop: Decimal, step: Decimal) -> list[Decimal]:
        if float(step) <= 0:
            raise self._error(text, "the step must be above 0")
        if (stop - start) / step >= MAX_CELLS:
            raise self._error(text, f"that is more than {MAX_CELLS:,} values. Use a larger step")
        return [start + step * i for i in range(int((stop - start) / step) + 1)]

    def _checked(self, exact: Decimal) -> int | float:
        """Converts a parsed number to the setting's type, and checks that it is in range."""
        number: int | float = float(format_value(float(exact))) + 0.0  # round to 12 digits; turn -0.0 into 0.0
        if self.kind != "real":
            if exact != exact.to_integral_value():
                raise self._error(number, "give an integer")
            number = int(exact)
        at_open_end = (self.open_low and number == self.low) or (self.open_high and number == self.high)
        if at_open_end or not self.low <= number <= self.high:
            low = f"{'above' if self.open_low else 'at least'} {format_value(self.low)}"
            high = f"{'below' if self.open_high else 'at most'} {format_value(self.high)}"
            bounds = " and ".join(text for text, end in ((low, self.low), (high, self.high)) if math.isfinite(end))
            raise self._error(number, f"it must be {bounds}{', or inf' if self.kind == 'pool' else ''}")
        return number


def format_duration(seconds: float) -> str:
    """Formats a duration in at most two units, such as '3 min 17 s'."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{seconds / 86400:,.1f} days"
    return (
        f"{hours} h {minutes} min" if hours else f"{minutes} min {whole_seconds} s" if minutes else f"{whole_seconds} s"
    )
