"""Reads the fields of a quantization_config, and names the field that is wrong."""

import re
from collections.abc import Mapping
from typing import Any

from mxfp4_mm.integrations.checkpoints.scheme import FP8, Config, refusal


def wrong(field: str, fault: str) -> ValueError:
    return refusal(f"{field} in its quantization_config {fault}")


def as_section(field: str, value: Any) -> Config:
    if value and not isinstance(value, Mapping):
        raise wrong(field, f"must be an object, got {value!r}")
    return value or {}


def section(config: Config, field: str) -> Config:
    return as_section(field, config.get(field))


def sections(config: Config, field: str) -> dict[str, Config]:
    return {name: as_section(f"{field}[{name!r}]", value) for name, value in section(config, field).items()}


def as_list(value: Any) -> list[Any]:
    """Tools write one thing, a list of one, or null for an empty list."""
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def names(config: Config, field: str) -> list[str]:
    found = as_list(config.get(field))
    if not all(isinstance(name, str) for name in found):
        raise wrong(field, f"must list names of layers, got {config[field]!r}")
    return found


def regex(field: str, pattern: str, template: str = "{}") -> re.Pattern[str]:
    try:
        re.compile(pattern)
        return re.compile(template.format(pattern))
    except re.error as error:
        raise wrong(field, f"has {pattern!r}, which is not a regular expression: {error}") from None


def fp8_blocks(config: Config, field: str) -> FP8:
    sizes = as_list(config.get(field))
    if len(sizes) != 2 or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise wrong(field, f"must be a block's rows and columns, got {config.get(field)!r}")
    return FP8(*sizes)


def size(config: Config, field: str) -> int | None:
    value = config.get(field)
    if value is not None and (type(value) is not int or value < 1):
        raise wrong(field, f"must be a positive integer or null, got {value!r}")
    return value


def refuse_any(config: Config, **features: str) -> None:
    for field, feature in features.items():
        if config.get(field):
            raise refusal(f"it needs {feature} ({field} in its quantization_config)")


def describe(spec: Config, *fields: str) -> str:
    return ", ".join(f"{field}={spec.get(field)}" for field in fields) if spec else "not quantized"
