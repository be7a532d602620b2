"""Packs the official AdCP schemas, from the `adcp` distribution, into the package.

Each release becomes one flat folder of a zip, in which every `$ref` is a path from that
folder. Prose is left out, apart from the top-level descriptions that `tools/list` shows.
"""

import json
import posixpath
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "adcp==9.3.0"
ARCHIVE = "adcp_http/core/protocol/schemas.zip"
RELEASES = ("3.0", "3.1", "3.2")
DERIVED_FOLDERS = {"bundled", "mcp"}
RELEASE_ROOT = re.compile(r"^(https://adcontextprotocol\.org)?/schemas/[^/]+/")
NAMED_SCHEMAS = {"properties", "patternProperties", "definitions", "$defs", "dependencies"}
LITERALS = {"const", "enum", "default", "required"}
PROSE = {"$schema", "$id", "$comment", "title", "description", "examples", "notes"}
PROSE |= {"enumDescriptions", "enumMetadata"}


def rooted(reference: str, path: str) -> str:
    if reference.startswith("#"):
        return path + reference
    if RELEASE_ROOT.match(reference):
        return RELEASE_ROOT.sub("", reference)
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), reference))


def lean(schema: Any, path: str) -> Any:
    if isinstance(schema, list):
        return [lean(item, path) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword == "$ref":
            kept[keyword] = "/" + rooted(value, path)
        elif keyword in NAMED_SCHEMAS:
            kept[keyword] = {name: lean(member, path) for name, member in value.items()}
        elif keyword in LITERALS:
            kept[keyword] = value
        elif keyword not in PROSE and not keyword.startswith("x-"):
            kept[keyword] = lean(value, path)
    return kept


def descriptions(schema: dict[str, Any]) -> dict[str, Any]:
    fields = schema.get("properties", {})
    return {
        "tool": schema.get("description", ""),
        "fields": {name: field.get("description", "") for name, field in fields.items()},
    }


def pack_release(archive: zipfile.ZipFile, folder: Path) -> None:
    def write(name: str, content: Any) -> None:
        archive.writestr(f"{folder.name}/{name}", json.dumps(content, separators=(",", ":")))

    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes())

    for file in sorted(folder.rglob("*.json")):
        name = file.relative_to(folder).as_posix()
        if "/" in name and name.split("/")[0] not in DERIVED_FOLDERS:
            write(name, lean(read(name), name))
    for name in ("brand.json", "adagents.json"):
        write(name, lean(read(name), name))

    manifest = read("manifest.json")
    for name, tool in manifest["tools"].items():
        request = read(tool["request_schema"])
        tool["requires_key"] = "idempotency_key" in request.get("required", ())
        write(f"descriptions/{name}.json", descriptions(request))
    recoveries = {code: entry["recovery"] for code, entry in manifest["error_codes"].items()}
    write("manifest.json", {"tools": manifest["tools"], "recoveries": recoveries})


def fetch_schemas(folder: Path) -> None:
    """Only files are needed. The distribution's dependencies do not install on every Python."""
    alone = ["--no-deps", "--only-binary", ":all:", "--ignore-requires-python"]
    download = [sys.executable, "-m", "pip", "download", "--quiet", *alone, "--dest", folder]
    subprocess.run([*download, SOURCE], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wanted = re.compile(rf"adcp/_schemas/({'|'.join(RELEASES)})/|.*-info/licenses/")
        wheel.extractall(folder, filter(wanted.match, wheel.namelist()))


class SchemaHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        with TemporaryDirectory() as name:
            fetch_schemas(source := Path(name))
            with zipfile.ZipFile(Path(self.root, ARCHIVE), "w", zipfile.ZIP_DEFLATED) as archive:
                archive.write(next(source.glob("*-info/licenses/LICENSE")), "LICENSE")
                for release in RELEASES:
                    pack_release(archive, source / "adcp/_schemas" / release)
        build_data["artifacts"].append(ARCHIVE)
