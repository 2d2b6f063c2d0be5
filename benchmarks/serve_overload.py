"""An embedder's server at ten times its capacity, with disconnects and bad bodies.

    python benchmarks/serve_overload.py model.bwx texts.txt --time 5m

Requests of 32 texts arrive at a fixed rate, each on a new connection, whatever the server does. A
tenth more hang up after sending, and a tenth more are malformed. It starts the server on loopback.
"""

import argparse
import asyncio
import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from blockwright.bench.serving.measuring import Server, start_server
from blockwright.formats.options import parse_duration

OVERLOAD, TEXTS = 10, 32
BAD_BODIES = b"{", b'{"input": [1.5]}', b'{"input": [[999999999]]}', b"\xff" * 5000, b"[" * 50_000


async def send(port, route, body=None, hang_up_after=None):
    """The status, or what went wrong."""
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError as error:
        return type(error).__name__
    head = f"{'GET' if body is None else 'POST'} {route} HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body or b'')}\r\n"
    try:
        writer.write(f"{head}Connection: close\r\n\r\n".encode() + (body or b""))
        if hang_up_after is not None:
            await asyncio.sleep(hang_up_after)
            return "hung up"
        return (await asyncio.wait_for(reader.read(), 120)).split(b" ", 2)[1].decode()
    except (OSError, IndexError) as error:
        return type(error).__name__
    finally:
        writer.close()


async def measure_capacity(port, bodies, seconds=5):
    async def client(end):
        count = 0
        while time.perf_counter() < end:
            count += await send(port, "/v1/embeddings", random.choice(bodies)) == "200"
        return count

    end = time.perf_counter() + seconds
    return sum(await asyncio.gather(*(client(end) for _ in range(4)))) / seconds


def probe(url, seconds):
    """In a process of its own, so that the clients' loop and garbage collector do not delay it."""
    server, end, waits, memory = Server(url, None), time.perf_counter() + seconds, [], []
    while (began := time.perf_counter()) < end:
        server.read("/health")
        waits.append(time.perf_counter() - began)
        if len(waits) % 10 == 1:
            found = re.search(
                rb"^process_resident_memory_bytes (\S+)", server.read("/metrics"), re.M
            )
            memory.append(float(found[1]) / 1e6)
        time.sleep(0.1)
    return np.array(waits) * 1e3, memory


async def overload(url, bodies, seconds, prober):
    port, outcomes = urlsplit(url).port, Counter()
    await measure_capacity(port, bodies)
    rate = OVERLOAD * await measure_capacity(port, bodies)

    async def request(kind, body, hang_up_after=None):
        outcomes[kind, await send(port, "/v1/embeddings", body, hang_up_after)] += 1

    began, sent = time.perf_counter(), 0
    probing = asyncio.wrap_future(prober.submit(probe, url, seconds))
    async with asyncio.TaskGroup() as group:
        for sent in range(1, round(rate * seconds)):
            await asyncio.sleep(max(began + sent / rate - time.perf_counter(), 0))
            group.create_task(request("good", random.choice(bodies)))
            if sent % 10 == 0:
                group.create_task(request("bad", random.choice(BAD_BODIES)))
                group.create_task(request("good", random.choice(bodies), random.random()))
        reached = sent / (time.perf_counter() - began)
        print(f"Its capacity is {rate / OVERLOAD:.0f} a second, and it was sent {reached:.0f}")
    waits, memory = await probing
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{kind:5} {outcome:22} {count:9,}")
    print("/health in ms, median, p99 and most:", np.percentile(waits, [50, 99, 100]).round(1))
    print("MB, by fifths:", [round(max(part)) for part in np.array_split(memory, 5)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("texts", type=Path, help="one on each line")
    parser.add_argument("--time", default="5m")
    options = parser.parse_args()
    random.seed(0)
    texts = list(filter(None, options.texts.read_text("utf-8").splitlines()))
    requests = ({"input": random.choices(texts, k=TEXTS)} for _ in range(500))
    bodies = [json.dumps(one | {"encoding_format": "base64"}).encode() for one in requests]
    with start_server(options.file, None) as (url, _), ProcessPoolExecutor(1) as prober:
        prober.submit(int).result()  # starts it before there are any clients' sockets to inherit
        asyncio.run(overload(url, bodies, parse_duration(options.time, "--time"), prober))


if __name__ == "__main__":
    main()
