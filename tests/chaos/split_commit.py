"""The same seller on a store that commits documents first and the reply a moment later."""

import asyncio
import os

from adcp_http.store import Check, Put
from tests.chaos.seller import seller
from tests.support.bookings import Faulty

DOCUMENTS = ("doc/", "idx/", "hold/")


class Splitting(Faulty):
    async def commit(self, operations, *, durable=True):
        if any(type(each) is Put and each.key.startswith("reply/") for each in operations):
            documents = [each for each in operations if each.key.startswith(DOCUMENTS)]
            operations = [each for each in operations if each not in documents]
            await self.real.commit([each for each in operations if type(each) is Check] + documents)
            await asyncio.sleep(0.1)
        return await self.real.commit(operations, durable=durable)


server = seller(os.environ["SELLER_KIND"], Splitting(os.environ["MCP_STORE_URL"]))
