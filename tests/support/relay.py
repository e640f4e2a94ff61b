"""A TCP relay on loopback that stands for a bad network: it delays, cuts and goes silent."""

import asyncio
import threading
import time
from contextlib import suppress


class Relay:
    """Forwards ``port`` to ``target_port``. "up" is towards the target, "down" is back.

    ``delay_s`` is added in each direction without limiting throughput, so a round trip costs twice that.
    """

    def __init__(self, target_port, delay_s=0.0):
        self.target_port, self.delay_s = target_port, delay_s
        self.connections = 0
        self.cuts = 0
        self.bytes = {"up": 0, "down": 0}
        self.silent = False  # accept connections, and pass nothing on: a board that lost its Wi-Fi
        self._marks = {"up": [], "down": []}
        self._writers = set()

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(ready)], daemon=True)
        self._thread.start()
        assert ready.wait(60)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def cut(self):
        """Break every open connection. New ones work."""
        self._loop.call_soon_threadsafe(self._cut)

    def cut_after(self, direction, *sizes):
        """Cut once for each size, when that many more bytes than now have passed in that direction."""
        self._marks[direction] = sorted(self.bytes[direction] + size for size in sizes)

    def _cut(self):
        self.cuts += bool(self._writers)
        while self._writers:
            self._writers.pop().transport.abort()

    async def _serve(self, ready):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=1024)
        self.port = server.sockets[0].getsockname()[1]
        ready.set()
        await self._stopping.wait()
        server.close()
        self._cut()

    async def _accept(self, reader, writer):
        self.connections += 1
        ends = {writer}
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
            ends.add(far_writer)
            self._writers |= ends
            await asyncio.gather(self._pump("up", reader, far_writer), self._pump("down", far_reader, writer))
        self._writers -= ends
        for end in ends:
            end.close()

    async def _pump(self, direction, reader, writer):
        queue = asyncio.Queue(1024)
        taking = asyncio.create_task(self._take(reader, queue))
        try:
            while (entry := await queue.get())[1]:
                await asyncio.sleep(max(0, entry[0] - time.monotonic()))
                while self.silent:
                    await asyncio.sleep(0.05)
                self.bytes[direction] += len(entry[1])
                marks = self._marks[direction]
                if marks and self.bytes[direction] >= marks[0]:
                    del marks[0]
                    self._cut()
                    return
                writer.write(entry[1])
                await writer.drain()
        finally:
            taking.cancel()
            writer.close()

    async def _take(self, reader, queue):
        with suppress(OSError):
            while chunk := await reader.read(1 << 16):
                await queue.put((time.monotonic() + self.delay_s, chunk))
        await queue.put((0, b""))
