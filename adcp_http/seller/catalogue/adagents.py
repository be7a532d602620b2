"""`adagents.json`, in which a publisher tells buyers who may sell its properties."""

from adcp_http import Json
from adcp_http.seller.catalogue.products import Catalogue

NAME = "adagents.json"


def document(catalogue: Catalogue) -> Json:
    """It counts only at the publisher's own domain, so it holds nothing that often changes."""
    publisher, inventory = catalogue.publisher, catalogue.inventory
    agent = {
        "url": catalogue.agent_url,
        "authorized_for": f"All advertising on {publisher.domain}",
        "authorization_type": "property_ids",
        "property_ids": list(inventory.properties),
        "delegation_type": "direct",
    }
    collections = list(inventory.collections.values())
    return {
        "contact": {"name": publisher.name[:255], "domain": publisher.domain},
        "properties": list(inventory.properties.values()),
        **({"collections": collections} if collections else {}),
        "authorized_agents": [agent],
    }
