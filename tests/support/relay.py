"""What stands between a worker and its database: a name that can move, or a firewall."""

import asyncio
import socket
import struct
from contextlib import suppress

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Relay:
    """`async with Relay(server) as relay:` passes each new connection on to `relay.server`."""

    def __init__(self, server):
        self.server = server
        self.silent = False
        """Whether a forgotten connection is ignored, instead of being reset."""
        self._clients, self._forgotten, self._cut, self._tasks = set(), set(), set(), set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for client in self._clients:
            client.transport.abort()
        await asyncio.gather(*self._tasks)

    def instead_of(self, url):
        return url.replace(f":{self.server.port}", f":{self.port}")

    def forget(self):
        """Neither end is told. Each connection is reset when it is next used."""
        self._forgotten |= self._clients

    def lose_next_replies(self):
        """Each connection's next request arrives, and a reset comes back."""
        self._cut |= self._clients

    async def _serve(self, requests, client):
        self._tasks.add(asyncio.current_task())
        self._clients.add(client)
        replies, server = await asyncio.open_connection("127.0.0.1", self.server.port)
        await asyncio.gather(
            self._copy(requests, server, client, self._forgotten),
            self._copy(replies, client, client, self._cut),
        )

    async def _copy(self, source, sink, client, broken):
        with suppress(OSError):
            while data := await source.read(2**16):
                if client not in broken:
                    sink.write(data)
                elif not self.silent:
                    line = client.get_extra_info("socket")
                    line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                    client.transport.abort()
        sink.close()
