"""The pages that every agent has. An agent's own come between `FIRST` and `LAST` in the menu."""

from adcp_http.console.pages import home, jobs, tasks, unsettled, webhooks
from adcp_http.console.registry import Pages

FIRST = [home.pages, tasks.pages]
LAST: list[Pages] = []
SYSTEM = [unsettled.pages, webhooks.pages, jobs.pages]
