"""What A2A and its AdCP profile fix by name or number."""

PROFILE = "https://adcontextprotocol.org/extensions/adcp/v3"
CARD_FILES = ("/.well-known/agent-card.json", "/.well-known/agent.json")

TASK_NOT_FOUND = -32001
TASK_NOT_CANCELABLE = -32002
UNSUPPORTED_OPERATION = -32004
CONTENT_TYPE_NOT_SUPPORTED = -32005
NO_EXTENDED_CARD = -32007
VERSION_NOT_SUPPORTED = -32009
