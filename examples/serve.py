"""Serve exported models as replicas on Ray Serve, on this machine alone.

python examples/serve.py model.bwx --replicas 2
curl 127.0.0.1:8000/predict --json '{"inputs": "a fine film"}'
"""

import argparse
import threading

from ray import serve

import blockwright as bw


def start(path: str, port: int, replicas: int, threads: int) -> None:
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(bw.serving.ray_application(path, replicas=replicas, threads=threads))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="a .bwx file")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="for each replica")
    args = parser.parse_args()
    with bw.runtime.local_ray(cpus=args.replicas * args.threads):
        start(**vars(args))
        print(f"Serving at http://127.0.0.1:{args.port}")
        threading.Event().wait()
