"""The reference seller as it is once each tool has been called in each release."""

from adcp_http.core.protocol.schemas import contracts
from adcp_http.seller import server

validators = [
    (contract.request, contract.response("completed"))
    for tool in server.tools
    for contract in contracts(tool).values()
]
