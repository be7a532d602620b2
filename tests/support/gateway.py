"""The events that AWS's gateways hand to a Lambda function."""

import base64
import json

from tests.operations.agent import TOKEN
from tests.support.rpc import modern

HOST = "abc123.lambda.invalid"
CLIENT = "203.0.113.7"


def _headers(host, token):
    return {
        "Host": host,
        "Accept": "application/json, text/event-stream",
        "Content-Type": "application/json",
        "X-Forwarded-For": f"198.51.100.1, {CLIENT}",  # The client wrote the first itself.
        "X-Forwarded-Port": "443",
        "X-Forwarded-Proto": "https",
    } | ({"Authorization": f"Bearer {token}"} if token else {})


def rest_api(message, path="/mcp", *, base="/prod", mapped=False, host=HOST, token=TOKEN):
    """Payload 1.0. `path` has a custom domain's base path in it, but never the stage."""
    headers = _headers(host, token)
    return {
        "resource": "/{proxy+}",
        "path": base + path if mapped else path,
        "httpMethod": "POST" if message else "GET",
        "headers": headers,
        "multiValueHeaders": {name: [value] for name, value in headers.items()},
        "queryStringParameters": None,
        "multiValueQueryStringParameters": None,
        "pathParameters": {"proxy": path.strip("/")},
        "requestContext": {"stage": "prod", "path": base + path, "identity": {"sourceIp": CLIENT}},
        "body": json.dumps(message) if message else None,
        "isBase64Encoded": False,
    }


def http_api(message, path="/mcp", *, stage="$default", host=HOST, token=TOKEN):
    """Payload 2.0."""
    path = path if stage == "$default" else f"/{stage}{path}"
    method = "POST" if message else "GET"
    return {
        "version": "2.0",
        "routeKey": "$default",
        "rawPath": path,
        "rawQueryString": "",
        "headers": {name.lower(): value for name, value in _headers(host, token).items()},
        "requestContext": {
            "stage": stage,
            "http": {"method": method, "path": path, "sourceIp": CLIENT},
        },
        "isBase64Encoded": False,
    } | ({"body": json.dumps(message)} if message else {})


def function_url(message, path="/mcp", **details):
    """Payload 2.0, here with its body in base64."""
    message, mirrored = modern(message) if message else (None, {})
    event = http_api(message, path, **details)
    event["headers"] |= mirrored
    body = base64.b64encode(event.get("body", "").encode()).decode()
    return event | {"body": body, "isBase64Encoded": True}


def content(reply):
    assert reply["statusCode"] == 200, reply
    return json.loads(reply["body"])["result"]["structuredContent"]
