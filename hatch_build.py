"""Packs the official AdCP schemas, from the `adcp` distribution, into the package.

Each release becomes one flat folder of a zip, in which every `$ref` is a path from that
folder. Prose is left out, apart from the top-level descriptions that `tools/list` shows.
The newest release also becomes `adcp_http.types`.
"""

import json
import posixpath
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datamodel_code_generator import DataModelType, InputFileType, PythonVersion, generate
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

TYPES = "adcp_http/types.py"
TYPES_HEADER = '''"""The messages of AdCP {release} and their parts, as plain dicts.

Generated from the official schemas when the package is built.
"""'''
ADDED_TO_REPLIES = {"status", "adcp_version", "context"}
NOT_RESULTS = ("submitted", "failed", "rejected")
OTHER_MESSAGES = (
    "core/mcp-webhook-payload.json",
    "media-buy/media-buy-delivery-webhook-result.json",
    "media-buy/get-products-rejected.json",
)

Schema = dict[str, Any]
UNWRITTEN: Schema = {}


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


def pascal(words: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", words))


def singular(name: str) -> str:
    one = re.sub(r"(?<![sui])s$", "", re.sub(r"ies$", "y", re.sub(r"(?<=ch)es$", "", name)))
    return one if one != name else f"{name}Item"


def arms_of(schema: Schema) -> list[list[Schema]]:
    """Each choice that a schema offers. A condition is a choice of its two branches."""
    choices = [schema[keyword] for keyword in ("oneOf", "anyOf") if keyword in schema]
    if "if" in schema:
        choices.append([schema.get("then", {}), schema.get("else", {})])
    return choices


def status_in(schema: Schema) -> Any:
    return schema.get("properties", {}).get("status", {}).get("const")


def any_of(members: list[Schema]) -> Schema:
    flat = [each for member in members for each in member.get("anyOf", [member])]
    values = [value for member in flat for value in member.get("enum", ())]
    if {"type": "string"} in flat:
        values = [value for value in values if not isinstance(value, str)]
    kept = [{"enum": list(dict.fromkeys(values))}] if values else []
    kept += [each for n, each in enumerate(flat) if "enum" not in each and each not in flat[:n]]
    return {} if {} in kept else kept[0] if len(kept) == 1 else {"anyOf": kept}


class Definitions:
    """A release's schemas, cut down to what a type can say, and each given a readable name.

    The arms of a union become one object, which needs what all of them need, so that a handler
    can read any field. Only a union of named schemas stays a union.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Schema] = {}
        self._names: dict[str, str] = {}
        self._by_name: dict[str, Schema] = {}
        self._inline: dict[str, str] = {}
        self._responses: set[str] = set()
        for tool, entry in self._load("manifest.json")["tools"].items():
            self._name(entry["request_schema"], pascal(f"{tool} request"))
            self._responses.add(self._name(entry["response_schema"], pascal(f"{tool} response")))
            self._keep_the_result(self._load(entry["response_schema"]))
        self._messages = [*self._names, *OTHER_MESSAGES]
        for file in sorted(folder.glob("core/*.json")) + sorted(folder.glob("enums/*.json")):
            self._name(file.relative_to(folder).as_posix())  # These have first choice of names.

    def written(self) -> dict[str, Schema]:
        for reference in self._messages:
            self._named(reference)
        return {name: each for name, each in self._by_name.items() if each is not UNWRITTEN}

    def _load(self, reference: str) -> Schema:
        path, _, pointer = reference.partition("#")

        def root(schema: Schema) -> Schema:
            if isinstance(schema.get("$ref"), str):
                schema["$ref"] = rooted(schema["$ref"], path)
            return schema

        if path not in self._files:
            self._files[path] = json.loads((self._folder / path).read_bytes(), object_hook=root)
        found = self._files[path]
        for step in pointer.split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step]
        return found

    def _keep_the_result(self, response: Schema) -> None:
        """A handler raises its errors and gets its hand-offs from `ctx.submit`."""
        for keyword in ("oneOf", "anyOf"):
            if results := [arm for arm in response.get(keyword, ()) if self._is_result(arm)]:
                response[keyword] = results
        if status_in(response.get("if", {})) in NOT_RESULTS:
            response["then"] = response.get("else", {})
        for part in [*list(self._parts(response))[1:], *filter(None, [response.get("else")])]:
            self._keep_the_result(part)

    def _is_result(self, arm: Schema) -> bool:
        arm = self._load(arm["$ref"]) if "$ref" in arm else arm
        return status_in(arm) not in NOT_RESULTS and self._required(arm) - {"status"} != {"errors"}

    def _reserve(self, *choices: str) -> str:
        numbered = (f"{choices[-1]}{n}" for n in count(2))
        name = next(each for each in chain(choices, numbered) if each not in self._by_name)
        self._by_name[name] = UNWRITTEN
        return name

    def _name(self, reference: str, name: str = "") -> str:
        if reference not in self._names:
            title = self._load(reference).get("title", "")
            path = reference.replace(".json", "")
            stem = re.search(r"[^/]+(/(\w+Of|\d+))*$", path)[0]
            plain = title if re.fullmatch(r"[A-Za-z][\w -]*", title) else stem
            whole = re.sub(r"#|\$defs|definitions|properties|^core/|^enums/", "", path)
            self._names[reference] = self._reserve(name or pascal(plain), pascal(whole))
        return self._names[reference]

    def _name_for(self, field: str, owner: str) -> str:
        """`MediaBuyDelivery`, not `GetMediaBuyDeliveryResponseMediaBuyDelivery`."""
        one = singular(pascal(field))
        repeats = owner in self._responses and "_" in field and one in owner
        return pascal(field) if repeats and one not in self._by_name else owner + pascal(field)

    def _named(self, reference: str) -> Schema:
        name = self._name(reference)
        if self._by_name[name] is UNWRITTEN:
            self._by_name[name] = {}
            schema = self._load(reference)
            self._by_name[name] = self._type(schema, name, is_named=True) | self._prose(schema)
        return {"$ref": f"#/$defs/{name}"}

    def _parts(self, schema: Schema) -> Iterator[Schema]:
        """The schema, and those that always apply with it."""
        if isinstance(schema, dict):
            yield schema
            base = [self._load(schema["$ref"])] if "$ref" in schema else []
            for part in base + schema.get("allOf", []):
                yield from self._parts(part)

    def _prose(self, schema: Schema) -> Schema:
        texts = (part["description"] for part in self._parts(schema) if "description" in part)
        return {"description": text} if (text := next(texts, None)) else {}

    def _required(self, schema: Schema) -> set[str]:
        required: set[str] = set()
        for part in self._parts(schema):
            required.update(part.get("required", ()))
            for arms in arms_of(part):
                required |= set.intersection(*map(self._required, arms))
        return required

    def _fields(self, schema: Schema) -> dict[str, list[Schema]]:
        """Each field's declarations. One that always applies gains only new fields from arms."""
        always: dict[str, list[Schema]] = {}
        sometimes: dict[str, list[Schema]] = {}
        for part in self._parts(schema):
            for name, field in part.get("properties", {}).items():
                if not any(map(self._has_type, always.get(name, ()))) and field is not False:
                    always[name] = [field]
            for arm in chain(*arms_of(part)):
                for name, fields in self._fields(arm).items():
                    known = sometimes.setdefault(name, [])
                    known += [field for field in fields if field not in known]
        for name, fields in sometimes.items():
            if not any(map(self._has_type, always.get(name, ()))):
                always[name] = [field for field in fields if self._has_type(field)] or fields
            elif wider := [field for field in fields if self._adds_to(always[name][0], field)]:
                always[name] = [{"allOf": always[name], "anyOf": [{}, *wider]}]
        return always

    def _adds_to(self, schema: Schema, arm: Schema) -> bool:
        typed = {name for name, field in arm.get("properties", {}).items() if self._has_type(field)}
        known = self._fields(schema).keys() if typed else None
        return bool(known and typed - known)

    def _has_type(self, schema: Schema) -> bool:
        """If not, it only adds a rule to a declaration that has."""
        return any(
            part.keys() & {"type", "const", "enum"}
            or any(all(map(self._has_type, arms)) for arms in arms_of(part))
            for part in self._parts(schema)
        )

    def _type(self, schema: Schema, name: str, *, is_named: bool = False) -> Schema:
        """`is_named` says that `name` is this very schema's, and not one to give a new object."""
        parts = list(self._parts(schema))
        fields = self._fields(schema)

        def first(keyword: str) -> Any:
            return next((part[keyword] for part in parts if keyword in part), None)

        base = {"$ref": first("$ref")}
        only_refers = base["$ref"] and fields.keys() == self._fields(base).keys()
        if only_refers and self._has_type(base) and not (is_named and fields):
            return self._named(base["$ref"])
        literals = [first("const")] if first("const") is not None else first("enum")
        if literals and all(isinstance(value, str | int | None) for value in literals):
            return {"enum": literals}
        arms = first("oneOf") or first("anyOf")
        if arms and not first("properties") and all(map(self._has_type, arms)):
            inline = [arm for arm in arms if self._fields(arm) and "$ref" not in arm]
            if not all(map(self._fields, arms)) or not inline:
                members = [arm for arm in arms if arm not in inline]
                members += [{"type": "object", "anyOf": inline}] if inline else []
                own = f"{name}Object" if is_named else name
                return any_of([self._type(member, own) for member in members])

        def of_kind(kind: str) -> Schema:
            if kind == "array":
                return {"type": kind, "items": self._type(first("items") or {}, singular(name))}
            if kind != "object":
                return {"type": kind}
            if fields:
                is_whole = is_named and len(kinds) == 1
                return self._object(schema, fields, name, is_whole)
            values = [*(first("patternProperties") or {}).values(), first("additionalProperties")]
            typed = [self._type(each, f"{name}Value") for each in values if each]
            return {"type": kind, "additionalProperties": any_of(typed or [{}]) or True}

        kinds = first("type") or (["object"] if fields else [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return any_of([of_kind(kind) for kind in kinds] or [{}])

    def _object(
        self, schema: Schema, fields: dict[str, list[Schema]], name: str, is_named: bool
    ) -> Schema:
        parts = list(self._parts(schema))
        for part in parts:
            if "$ref" in part:
                self._named(part["$ref"])  # first, so that inherited parts are named after it
        required = self._required(schema) & fields.keys()
        if name in self._responses:
            required -= ADDED_TO_REPLIES
        properties = {}
        for field, declared in fields.items():
            either = declared[0] if len(declared) == 1 else {"anyOf": declared}
            own = self._name_for(field, name)
            properties[field] = self._type(either, own) | self._prose(declared[0])
        written = {"type": "object", "properties": properties, "required": sorted(required)}
        if is_named:
            return written
        if (text := json.dumps(written)) not in self._inline:
            self._inline[text] = self._reserve(name, f"{name}Object")
            self._by_name[self._inline[text]] = written | self._prose(schema)
        return {"$ref": f"#/$defs/{self._inline[text]}"}


def typed_dicts(folder: Path) -> str:
    source = generate(
        json.dumps({"$defs": Definitions(folder).written()}),
        input_file_type=InputFileType.JsonSchema,
        output_model_type=DataModelType.TypingTypedDict,
        target_python_version=PythonVersion.PY_311,
        custom_file_header=TYPES_HEADER.format(release=folder.name),
        use_schema_description=True,
        use_field_description=True,
        use_closed_typed_dict=False,
        disable_future_imports=True,
        skip_root_model=True,
        formatters=[],
    )
    return str(source)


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
            types = typed_dicts(source / "adcp/_schemas" / RELEASES[-1])
        Path(self.root, TYPES).write_text(types, encoding="utf-8")
        build_data["artifacts"] += [ARCHIVE, TYPES]
