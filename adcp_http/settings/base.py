"""The base of every group of options. It knows where each value came from."""

from pathlib import Path
from typing import Any, Self

from pydantic import (
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from adcp_http.settings.fields import option, spelling_of
from adcp_http.settings.problems import ConfigError, unknown_setting
from adcp_http.settings.sources import Environment, Given, TomlFile


class Settings(BaseSettings):
    """A group of options, each declared with `option`."""

    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    config_file: Path | None = option(
        None, "MCP_CONFIG_FILE", None, "The TOML file. Unset: `./config.toml`, if there is one."
    )
    _origins: dict[str, str] = PrivateAttr(default_factory=dict)

    def origin_of(self, name: str) -> str:
        """Where an option's value came from, in words."""
        return self._origins.get(name, "default")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, Environment(settings_cls), TomlFile(settings_cls)

    @model_validator(mode="wrap")
    @classmethod
    def _explain(cls, data: dict[str, Any], validate: ModelWrapValidatorHandler[Self]) -> Self:
        given = {
            name: value if isinstance(value, Given) else Given(value, "an argument")
            for name, value in data.items()
        }
        try:
            settings = validate({name: entry.value for name, entry in given.items()})
        except ValidationError as error:
            raise ConfigError(cls._describe(error.errors()[0], given)) from None
        settings._origins = {name: entry.origin for name, entry in given.items()}
        return settings

    @classmethod
    def _describe(cls, error: ErrorDetails, given: dict[str, Given]) -> str:
        problem = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:
            return problem
        name = str(error["loc"][0])
        if name not in cls.model_fields:
            return unknown_setting(name, "given as an argument", cls.model_fields)
        value, origin = given[name]
        shown = "" if spelling_of(cls.model_fields[name]).secret else f" {value!r}"
        return f"Bad {name}{shown}, from {origin}: {problem}"
