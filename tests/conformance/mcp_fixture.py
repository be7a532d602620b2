"""The tools, resources and prompts that the official MCP conformance suite calls by name.

Serve it with MCP_SERVER=tests.conformance.mcp_fixture:server and MCP_AUTH=none.
"""

import asyncio
import io
import json
import wave
import zlib
from typing import Annotated

import mcp_types as types
from mcp.server.mcpserver import Audio, Context, Image, UserMessage
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError
from pydantic import Field

from adcp_http import AdcpServer

server = AdcpServer(name="conformance-fixture", version="1.0.0")
mcp = server.mcp


def red_pixel():
    def chunk(body):
        return (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)

    header = b"IHDR" + (1).to_bytes(4) * 2 + bytes([8, 2, 0, 0, 0])
    parts = [header, b"IDAT" + zlib.compress(b"\0\xff\0\0"), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def silence():
    with io.BytesIO() as file:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 1, 8000, 0, "NONE", ""))
            sound.writeframes(b"\x80" * 8)
        return file.getvalue()


def picture():
    return Image(data=red_pixel(), format="png").to_image_content()


def embedded(uri, text, mime_type="text/plain"):
    contents = types.TextResourceContents(uri=uri, text=text, mime_type=mime_type)
    return types.EmbeddedResource(resource=contents)


def form(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def user_says(text):
    return [types.SamplingMessage(role="user", content=types.TextContent(text=text))]


def tool(function):
    return mcp.tool(structured_output=False)(function)


@tool
async def test_simple_text():
    """Returns text."""
    return "This is a simple text response for testing."


@tool
async def test_image_content():
    """Returns an image."""
    return picture()


@tool
async def test_audio_content():
    """Returns a sound."""
    return Audio(data=silence(), format="wav")


@tool
async def test_embedded_resource():
    """Returns a resource."""
    return embedded("test://embedded-resource", "This is an embedded resource content.")


@tool
async def test_multiple_content_types():
    """Returns text, an image and a resource."""
    data = json.dumps({"test": "data", "value": 123})
    resource = embedded("test://mixed-content-resource", data, "application/json")
    return ["Multiple content types test:", picture(), resource]


@tool
async def test_error_handling():
    """Always fails."""
    raise ToolError("This tool intentionally returns an error for testing")


@tool
async def test_tool_with_logging(ctx: Context):
    """Logs three lines."""
    for stage in ("execution started", "processing data", "execution completed"):
        await ctx.info(f"Tool {stage}")
        await asyncio.sleep(0.05)
    return "Logged"


mcp.add_tool(test_tool_with_logging, name="test_logging_tool", structured_output=False)


@tool
async def test_tool_with_progress(ctx: Context):
    """Reports progress three times."""
    for done in (0, 50, 100):
        await ctx.report_progress(done, 100)
        await asyncio.sleep(0.05)
    return "Done"


@tool
async def test_reconnection(ctx: Context):
    """Closes its stream before it answers."""
    await ctx.close_sse_stream()
    await asyncio.sleep(0.1)
    return "Resumed"


@tool
async def test_header(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    """Has an argument that is mirrored in a header."""
    return region


@tool
async def test_trigger_tool_change(ctx: Context):
    """Announces a change of tools."""
    await ctx.notify_tools_changed()
    return "Announced"


@tool
async def test_trigger_prompt_change(ctx: Context):
    """Announces a change of prompts."""
    await ctx.notify_prompts_changed()
    return "Announced"


# Before 2026-07-28, a handler sends the client a request and waits.


@tool
async def test_sampling(prompt: str, ctx: Context):
    """Asks the client's model."""
    reply = await ctx.session.create_message(
        user_says(prompt), max_tokens=100, related_request_id=ctx.request_id
    )
    return f"LLM response: {reply.content.text}"


async def elicit(ctx, message, schema):
    reply = await ctx.session.elicit_form(message, schema, related_request_id=ctx.request_id)
    return f"Elicitation completed: action={reply.action}, content={json.dumps(reply.content)}"


@tool
async def test_elicitation(message: str, ctx: Context):
    """Asks the user."""
    return await elicit(ctx, message, form(username={"type": "string"}, email={"type": "string"}))


@tool
async def test_elicitation_sep1034_defaults(ctx: Context):
    """Asks with a default of each type."""
    schema = form(
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    )
    return await elicit(ctx, "Check these", schema | {"required": []})


@tool
async def test_elicitation_sep1330_enums(ctx: Context):
    """Asks with each kind of choice."""
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    schema = form(
        untitledSingle=plain,
        titledSingle={"type": "string", "oneOf": titled},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": list("ABC")},
        untitledMulti={"type": "array", "items": plain},
        titledMulti={"type": "array", "items": {"anyOf": titled}},
    )
    return await elicit(ctx, "Choose", schema)


# From 2026-07-28 on, it returns its questions and is called again.


def question(field, kind="string"):
    schema = form(**{field: {"type": kind}})
    params = types.ElicitRequestFormParams(message=f"Give {field}", requested_schema=schema)
    return types.ElicitRequest(params=params)


def sample(text):
    params = types.CreateMessageRequestParams(messages=user_says(text), max_tokens=100)
    return types.CreateMessageRequest(params=params)


def unanswered(ctx, state=None, **requests):
    """The result that asks again, unless every request has its answer."""
    if requests.keys() <= (ctx.input_responses or {}).keys() and ctx.request_state == state:
        return None
    return types.InputRequiredResult(input_requests=requests, request_state=state)


@tool
async def test_input_required_result_elicitation(ctx: Context):
    """Asks for a name."""
    return (
        unanswered(ctx, user_name=question("name"))
        or f"Hello, {ctx.input_responses['user_name'].content['name']}!"
    )


mcp.add_tool(
    test_input_required_result_elicitation,
    name="test_streaming_elicitation",
    structured_output=False,
)


@tool
async def test_input_required_result_sampling(ctx: Context):
    """Asks the client's model."""
    return (
        unanswered(ctx, capital_question=sample("What is the capital of France?"))
        or ctx.input_responses["capital_question"].content.text
    )


@tool
async def test_input_required_result_list_roots(ctx: Context):
    """Asks for the client's roots."""
    return unanswered(ctx, client_roots=types.ListRootsRequest()) or " ".join(
        str(root.uri) for root in ctx.input_responses["client_roots"].roots
    )


@tool
async def test_input_required_result_request_state(ctx: Context):
    """Keeps state between two rounds."""
    return unanswered(ctx, "asked", confirm=question("ok", "boolean")) or "state-ok"


mcp.add_tool(
    test_input_required_result_request_state,
    name="test_input_required_result_tampered_state",
    structured_output=False,
)


@tool
async def test_input_required_result_multiple_inputs(ctx: Context):
    """Asks three things at once."""
    requests = {
        "user_name": question("name"),
        "greeting": sample("Generate a greeting"),
        "client_roots": types.ListRootsRequest(),
    }
    return unanswered(ctx, "asked", **requests) or "All answered"


@tool
async def test_input_required_result_multi_round(ctx: Context):
    """Asks two things in turn."""
    if ctx.request_state != "second" and (
        first := unanswered(ctx, "first", step1=question("name"))
    ):
        return first
    return unanswered(ctx, "second", step2=question("color")) or "Both answered"


@tool
async def test_input_required_result_capabilities(ctx: Context):
    """Asks only in the ways that the client declared."""
    requests = {}
    if ctx.client_capabilities.sampling is not None:
        requests["greeting"] = sample("Generate a greeting")
    if ctx.client_capabilities.elicitation is not None:
        requests["user_name"] = question("name")
    return unanswered(ctx, **requests) or "Nothing left to ask"


@tool
async def test_missing_capability(ctx: Context):
    """Needs sampling."""
    if ctx.client_capabilities.sampling is None:
        needed = {"requiredCapabilities": {"sampling": {}}}
        raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "This tool needs sampling", needed)
    return "Sampling is there"


@mcp.resource("test://static-text", mime_type="text/plain")
async def static_text():
    """Some text."""
    return "This is the content of the static text resource."


@mcp.resource("test://static-binary", mime_type="image/png")
async def static_binary():
    """An image."""
    return red_pixel()


@mcp.resource("test://watched-resource", mime_type="text/plain")
async def watched():
    """Something to subscribe to."""
    return "Watched"


@mcp.resource("test://template/{id}/data", mime_type="application/json")
async def by_id(id: str):
    """The data of one id."""
    return json.dumps({"id": id, "templateTest": True, "data": f"Data for ID: {id}"})


@mcp.prompt()
async def test_simple_prompt():
    """Has no arguments."""
    return "This is a simple prompt for testing."


@mcp.prompt()
async def test_prompt_with_arguments(arg1: str, arg2: str):
    """Repeats its arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@mcp.prompt()
async def test_prompt_with_embedded_resource(resourceUri: str):  # noqa: N803
    """Embeds a resource."""
    resource = embedded(resourceUri, "Embedded resource content for testing.")
    return [UserMessage(resource), UserMessage("Please process the embedded resource above.")]


@mcp.prompt()
async def test_prompt_with_image():
    """Embeds an image."""
    return [UserMessage(picture()), UserMessage("Please analyze the image above.")]


@mcp.prompt()
async def test_input_required_result_prompt(ctx: Context):
    """Asks for its context."""
    return (
        unanswered(ctx, user_context=question("context"))
        or f"Consider {ctx.input_responses['user_context'].content['context']}"
    )


@mcp.completion()
async def complete(ref, argument, context):
    words = ("paris", "park", "party", "test")
    return types.Completion(values=[word for word in words if word.startswith(argument.value)])
