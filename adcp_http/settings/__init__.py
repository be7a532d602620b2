"""Reads settings from keyword arguments, then the environment, then the TOML file."""

from adcp_http.settings.base import Settings
from adcp_http.settings.fields import (
    AnyCase,
    Size,
    TextList,
    ascii_host,
    beside_file,
    declared_variables,
    option,
    spelling_of,
    split_list,
)
from adcp_http.settings.problems import ConfigError, nearest, syntax_problem
from adcp_http.settings.sources import Given, read_text, unread_file, variables

__all__ = [
    "AnyCase",
    "ConfigError",
    "Given",
    "Settings",
    "Size",
    "TextList",
    "ascii_host",
    "beside_file",
    "declared_variables",
    "nearest",
    "option",
    "read_text",
    "spelling_of",
    "split_list",
    "syntax_problem",
    "unread_file",
    "variables",
]
