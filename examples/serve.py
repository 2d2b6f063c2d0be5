"""Serve an exported text model over HTTP with Ray Serve, batching the requests that come together.

python examples/serve.py model.bwx
curl 127.0.0.1:8000 --json '{"text": "a fine film"}'
"""

import argparse
import asyncio
import threading

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import blockwright as bw


def keep_replica_on_loopback() -> None:
    """Each replica also listens for other deployments, on every interface, and has no setting."""
    from ray.serve._private import replica

    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


@serve.deployment(max_ongoing_requests=64)
class Model:
    def __init__(self, path: str, threads: int) -> None:
        keep_replica_on_loopback()  # not on a cluster of several machines
        self.program = bw.runtime.load(path, threads=threads)

    def respond(self, texts: list[str]) -> list[JSONResponse]:
        try:
            results = list(self.program.map(texts))
        except ValueError as error:
            if len(texts) == 1:
                return [JSONResponse({"error": str(error)}, 400)]
            # One bad text must not fail the others.
            return [self.respond([text])[0] for text in texts]
        return [
            JSONResponse(self.program.answer(result) or {n: a.tolist() for n, a in result.items()})
            for result in results
        ]

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.002)
    async def respond_in_batches(self, texts: list[str]) -> list[JSONResponse]:
        # In a thread, so that the next batch gathers meanwhile.
        return await asyncio.to_thread(self.respond, texts)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            text = (await request.json())["text"]
        except (ValueError, KeyError, TypeError):
            text = None
        if not isinstance(text, str):
            return JSONResponse({"error": 'send JSON such as {"text": "a fine film"}'}, 400)
        return await self.respond_in_batches(text)


def start(path: str, port: int, replicas: int, threads: int) -> None:
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    options = Model.options(num_replicas=replicas, ray_actor_options={"num_cpus": threads})
    serve.run(options.bind(path, threads))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="a .bwx that has a tokenizer")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="for each replica")
    args = parser.parse_args()
    with bw.runtime.local_ray(cpus=args.replicas * args.threads):
        start(**vars(args))
        print(f"Serving at http://127.0.0.1:{args.port}")
        threading.Event().wait()
