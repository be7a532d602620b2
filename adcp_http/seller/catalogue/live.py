"""The catalogue that is in force."""

from pathlib import Path

from adcp_http.seller.catalogue.file import read_catalogue
from adcp_http.seller.catalogue.products import Catalogue


class LiveCatalogue:
    def __init__(self, path: Path) -> None:
        self.latest = Catalogue(read_catalogue(path))
        """What `current` last gave, for code that cannot wait."""

    async def current(self) -> Catalogue:
        return self.latest
