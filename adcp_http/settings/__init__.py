"""Reads settings from keyword arguments, then the environment, then the TOML file."""

from adcp_http.settings.base import Settings
from adcp_http.settings.fields import (
    AnyCase,
    TextList,
    ascii_host,
    beside_file,
    declared_variables,
    option,
    spelling_of,
    split_list,
)
from adcp_http.settings.problems import ConfigError, nearest
from adcp_http.settings.sources import Given, read_text

__all__ = [
    "AnyCase",
    "ConfigError",
    "Given",
    "Settings",
    "TextList",
    "ascii_host",
    "beside_file",
    "declared_variables",
    "nearest",
    "option",
    "read_text",
    "spelling_of",
    "split_list",
]
