"""The pages that every agent has. An agent's own come between `FIRST` and `LAST` in the menu."""

from adcp_http.console.pages import (
    buyers,
    history,
    home,
    jobs,
    password,
    tasks,
    unsettled,
    webhooks,
)

FIRST = [home.pages, tasks.pages]
LAST = [buyers.pages]
SYSTEM = [unsettled.pages, webhooks.pages, jobs.pages, history.pages, password.pages]
