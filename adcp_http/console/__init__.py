"""The operators' console, and what an agent needs to add pages to it.

Nothing imports this package until the agent has an operator.
"""

from adcp_http.console.formats import Formats
from adcp_http.console.registry import Need, Pages, TaskView
from adcp_http.console.visit import Upload, Visit

__all__ = ["Formats", "Need", "Pages", "TaskView", "Upload", "Visit"]
