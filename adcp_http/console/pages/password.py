"""An operator's own password."""

from starlette.responses import Response

from adcp_http.console.registry import Pages
from adcp_http.console.visit import Visit
from adcp_http.core.operators import SHORTEST_PASSWORD
from adcp_http.middleware.auth.operators import SIGN_IN
from adcp_http.server import AdcpServer

PASSWORD = "/password"

pages = Pages()


@pages.page(PASSWORD)
async def password(visit: Visit[AdcpServer]) -> Response:
    return visit.render("console/password.html", shortest=SHORTEST_PASSWORD)


@pages.action(PASSWORD)
async def change(visit: Visit[AdcpServer]) -> Response:
    # Not `visit.field`, which trims: a password may begin or end with a space.
    old, new, again = (visit.submission.form.get(name, "") for name in ("old", "new", "again"))
    if new != again:
        raise ValueError("The two new passwords differ: type them again")
    await visit.server.operators.change_password(visit.operator.name, old, new, client=visit.client)
    return visit.done("Your password has been changed", visit.url(SIGN_IN, changed="yes"))
