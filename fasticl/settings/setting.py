"""What a setting is, and how one value or a sweep of values is read."""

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
MAX_NESTING = 16  # of the lists and tables in a file
_SWITCHES = {"on": True, "true": True, "yes": True, "1": True, "off": False, "false": False, "no": False, "0": False}


def option_name(name: str) -> str:
    """A setting's name as an option."""
    return "--" + name.replace("_", "-")


def format_value(value: Any) -> str:
    """A value as a user would type it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def normalise_name(text: str) -> str:
    """A name or a choice, whatever its case, its padding or the width of its letters."""
    return unicodedata.normalize("NFKC", text).strip().lower()


def format_settings(settings: Mapping[str, Any], names: Iterable[str] | None = None) -> str:
    """Settings on one line; with `names`, those of them that there are."""
    names = settings if names is None else names
    return " ".join(f"{name}={format_value(settings[name])}" for name in names if name in settings)


def pluralise(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def choice(name: str, given: Any, choices: tuple[str, ...]) -> str:
    """The one of `choices` that an option names."""
    return Setting(name, "choice", "", choices=choices).one(given)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or all of them if none is near."""
    known = sorted(set(known))
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def reject_unknown(given: Iterable[str], known: Collection[str], complaint: str) -> None:
    """`complaint` is the start of a sentence that ends with the unknown name, like 'There is no setting'."""
    for name in given:
        if name not in known:
            raise SettingsError(f"{complaint} '{name}'. {suggest(name, known)}")


def reject_deep_nesting(data: Any) -> None:
    """Raises RecursionError, as a parser does on a file that is nested deeper still."""
    level = [data]
    for _ in range(MAX_NESTING):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise RecursionError


def as_list(given: Any) -> list[Any]:
    """The items of a sequence or of text with commas. Anything else is a list of one."""
    if isinstance(given, str):
        return given.split(",")
    return list(given) if isinstance(given, list | tuple | range) else [given]


def span_range(span: int | str) -> range:
    """The sizes in a span: 8, or '7-9'."""
    low, _, high = str(span).partition("-")
    return range(int(low), int(high or low) + 1)


def times_of(times: int | str) -> int:
    """The count in 20, or in 'log:20'."""
    return int(str(times).removeprefix("log:"))


def spaced_steps(times: int | str, steps: int) -> list[int]:
    """Where those times fall in a run of that many steps. The last is its end."""
    count = times_of(times)
    if isinstance(times, str):
        return sorted({round(steps ** (i / (count - 1))) for i in range(count)})
    return sorted({-(-steps * (i + 1) // count) for i in range(count)})


@dataclass(frozen=True)
class Setting:
    """A `pool` is a count or inf. A `span` is a count or an inclusive range of them, like 7-9.

    `times` is how often in training: a count of evenly spaced steps, or of log-spaced ones, like log:20.
    A `pattern` is choices joined by +.
    """

    name: str
    kind: Kind
    default: Value
    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False
    choices: tuple[str, ...] = ()
    infinite: bool = False  # whether a real may be inf or -inf
    optional: bool = False  # whether it may be None, which is the value "none" in a cell

    def argument(self, value: Value) -> Any:
        """A cell's value, as its class is given it."""
        return None if self.optional and value == "none" else value

    def values(self, given: Any) -> tuple[Value, ...]:
        """The values in a number, a sequence, or text like '30,60', '15:180:15', '4:2048' or '1e-4:1e-2:x3'."""
        if hasattr(given, "tolist"):
            single = str(getattr(given, "dtype", "")).endswith("float32")
            given = [float(f"{x:.7g}") for x in given.reshape(-1).tolist()] if single else given.tolist()
        if isinstance(given, range) and given[MAX_CELLS:]:
            raise self._refuse(given, f"that is more than {MAX_CELLS:,} values. Use a larger step")
        if isinstance(given, str):
            found = [value for part in given.split(",") for value in self._part(part.strip(), given)]
        elif isinstance(given, list | tuple | range):
            found = [value for part in given for value in self.values(part)]
        elif isinstance(given, bool | int | float) or (given is None and self.optional):
            found = self._part(repr(given), given)
        else:
            raise self._refuse(given, "give a value, or a list of values")
        if not found:
            raise self._refuse(given, "give at least one value")
        return tuple(dict.fromkeys(found))

    def one(self, given: Any) -> Any:
        """The value of a setting that cannot be swept."""
        first, *others = self.values(given)
        if others:
            raise self._refuse(given, "give a single value")
        return first

    def _refuse(self, given: Any, reason: str) -> SettingsError:
        return SettingsError(f"{option_name(self.name)} {format_value(given) or repr(given)}: {reason}.")

    def _part(self, text: str, given: Any) -> list[Value]:
        if not text:
            raise self._refuse(given, "a value is missing. Write a list like 30,60,120, with no spaces")
        if self.optional and normalise_name(text) == "none":
            return ["none"]
        if self.kind == "text":
            return [text]
        if self.kind == "switch":
            if normalise_name(text) not in _SWITCHES:
                raise self._refuse(text, "write on or off")
            return [_SWITCHES[normalise_name(text)]]
        if self.kind == "pattern":
            if not all(map(str.strip, text.split("+"))):
                raise self._refuse(text, f"a name is missing beside a +. Join names by it, as in {self.default}")
            return ["+".join(replace(self, kind="choice").one(part) for part in text.split("+"))]
        if self.kind == "choice":
            if normalise_name(text) not in self.choices:
                raise SettingsError(f"{option_name(self.name)} {text}: no such choice. {suggest(text, self.choices)}")
            return [normalise_name(text)]
        return self._numbers(text)

    def _numbers(self, text: str) -> list[Value]:
        if self.kind == "pool" and normalise_name(text) in ("inf", "infinity", "∞"):
            return [math.inf]
        if self.infinite and normalise_name(text) in ("inf", "-inf"):
            return [float(normalise_name(text))]
        if self.kind == "times" and normalise_name(text).startswith("log:"):
            try:
                return [f"log:{replace(self, kind='count', low=2).one(text[4:])}"]
            except SettingsError:
                rule = f"K in log:K must be an integer of at least 2 and at most {self.high:,}, as in log:20"
                raise self._refuse(text, rule) from None
        if self.kind == "span" and re.fullmatch(r"\d+-\d+", text):
            low, high = (self._checked(self._number(end)) for end in text.split("-"))
            if low > high:
                raise self._refuse(text, f"the span runs backwards. Write {high}-{low}")
            return [low if low == high else f"{low}-{high}"]
        return [self._checked(number) for number in (self._range(text) if ":" in text else [self._number(text)])]

    def _number(self, text: str) -> Decimal:
        """Decimal, so that 0.1:0.3:0.1 ends on 0.3 and names the same cells as a list would."""
        try:
            number = Decimal(text.strip().removesuffix("°"))
        except InvalidOperation:
            raise self._refuse(text, "that is not a number") from None
        if not number.is_finite() or not math.isfinite(number):
            aside = " (inf may stand alone or in a list)" if self.kind == "pool" else ""
            raise self._refuse(text, f"give a finite number{aside}")
        return number

    def _range(self, text: str) -> list[Decimal]:
        ends = text.split(":")
        factor = len(ends) == 3 and normalise_name(ends[2]).startswith(("x", "×", "*"))
        parts = [self._number(part) for part in ([*ends[:2], ends[2].strip()[1:]] if factor else ends)]
        if len(parts) > 3:
            raise self._refuse(text, "a range is start:stop:step")
        start, stop = parts[:2]
        if start > stop:
            steps = [f"x{max(step, 1 / step):.6g}" if factor and step > 0 else f"{abs(step)}" for step in parts[2:]]
            raise self._refuse(text, f"the range runs backwards. Write {':'.join([ends[1], ends[0], *steps])}")
        self._checked(start)
        if len(parts) == 2:
            return self._doubling(text, start, stop)
        return self._geometric(text, *parts) if factor else self._arithmetic(text, *parts)

    def _doubling(self, text: str, start: Decimal, stop: Decimal) -> list[Decimal]:
        if self.kind == "real":
            raise self._refuse(text, f"only counts double; this range needs a step, as in {text}:STEP")
        if start < 1:
            raise self._refuse(text, f"doubling must start from 1 or more. Give a step, as in {text}:1")
        return [start * 2**power for power in range(int(stop / start).bit_length())]

    def _geometric(self, text: str, start: Decimal, stop: Decimal, factor: Decimal) -> list[Decimal]:
        if start <= 0 or factor <= 1:
            raise self._refuse(text, "a geometric range must start above 0, with a factor above 1")
        count = int((stop / start).ln() / factor.ln() + Decimal("1e-9")) + 1
        if count > MAX_CELLS:
            raise self._refuse(text, f"that is more than {MAX_CELLS:,} values. Use a larger factor")
        return [start * factor**power for power in range(count)]

    def _arithmetic(self, text: str, start: Decimal, stop: Decimal, step: Decimal) -> list[Decimal]:
        if float(step) <= 0:
            raise self._refuse(text, "the step must be above 0")
        if (stop - start) / step >= MAX_CELLS:
            raise self._refuse(text, f"that is more than {MAX_CELLS:,} values. Use a larger step")
        return [start + step * i for i in range(int((stop - start) / step) + 1)]

    def _checked(self, exact: Decimal) -> int | float:
        number: int | float = float(format_value(float(exact))) + 0.0  # 0.1 + 0.2 is 0.3, and no zero is negative
        if self.kind != "real":
            if exact != exact.to_integral_value():
                raise self._refuse(number, "give a whole number")
            number = int(exact)
        at_open_end = (self.open_low and number == self.low) or (self.open_high and number == self.high)
        if at_open_end or not self.low <= number <= self.high:
            low = f"{'above' if self.open_low else 'at least'} {format_value(self.low)}"
            high = f"{'below' if self.open_high else 'at most'} {format_value(self.high)}"
            bounds = " and ".join(text for text, end in ((low, self.low), (high, self.high)) if math.isfinite(end))
            raise self._refuse(number, f"it must be {bounds}{', or inf' if self.kind == 'pool' else ''}")
        return number


def format_duration(seconds: float) -> str:
    """A length of time, to the precision that a person wants."""
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{seconds / 86400:,.1f} days"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {whole} s" if minutes else f"{whole} s"
