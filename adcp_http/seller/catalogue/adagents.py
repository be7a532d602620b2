"""`adagents.json`, in which a publisher tells buyers who may sell its site."""

from adcp_http import Json
from adcp_http.seller.catalogue.file import Publisher
from adcp_http.seller.catalogue.formats import PROPERTY_ID

NAME = "adagents.json"


def document(publisher: Publisher) -> Json:
    """It counts only at the publisher's own domain, so it holds nothing that often changes."""
    contact = {"name": publisher.name[:255], "domain": publisher.domain}
    site = {
        "property_id": PROPERTY_ID,
        "property_type": "website",
        "name": publisher.name,
        "identifiers": [{"type": "domain", "value": publisher.domain}],
        "publisher_domain": publisher.domain,
    }
    agent = {
        "url": str(publisher.agent_url),
        "authorized_for": f"All advertising on {publisher.domain}",
        "authorization_type": "property_ids",
        "property_ids": [PROPERTY_ID],
        "delegation_type": "direct",
    }
    return {"contact": contact, "properties": [site], "authorized_agents": [agent]}
