"""Finds the packages that `bench.gpu` needs and this Python lacks. It imports only the standard library."""

import importlib.metadata
import importlib.util
import re
import shlex
import sys
import tomllib
from pathlib import Path

_FROM_DEV = ("pytest", "pytest-xdist", "triton")  # the part of the `dev` extra that the GPU tests use
_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+)(>=(?P<lowest>[\d.]+))?[^;]*(; sys_platform == '(?P<platform>\w+)')?")


def _needed(pyproject: Path) -> list[re.Match[str]]:
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    dev = filter(None, map(_REQUIREMENT.match, project["optional-dependencies"]["dev"]))
    needed = [*map(_REQUIREMENT.match, project["dependencies"]), *(each for each in dev if each["name"] in _FROM_DEV)]
    return [each for each in needed if each and each["platform"] in (None, sys.platform)]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def unmet(pyproject: Path) -> tuple[list[str], list[str]]:
    """Return the requirements whose package is missing, and those whose package is too old."""
    missing, old = [], []
    for each in _needed(pyproject):
        requirement = each[0].partition(";")[0]
        try:
            if _numbers(importlib.metadata.version(each["name"])) < _numbers(each["lowest"] or ""):
                old.append(requirement)
        except importlib.metadata.PackageNotFoundError:
            if not importlib.util.find_spec(each["name"].replace("-", "_")):  # Triton also comes as pytorch-triton
                missing.append(requirement)
    return missing, old


def install_command(requirements: list[str]) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
