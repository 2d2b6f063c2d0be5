"""`blockwright serve`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blockwright.cli.text_options import announce
from blockwright.formats import options


def serve(
    files: Annotated[
        list[str], Argument(help="The .bwx files. Requests name each by its stem, or as NAME=FILE.")
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port, or 0 for any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(envvar="BLOCKWRIGHT_API_KEY", help="What clients must send as their bearer token."),
    ] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut a text that is too long, in place of refusing it.")
    ] = False,
    threads: Annotated[
        int | None,
        Option(min=1, help="Threads for each model.", show_default="all; on Ray, 1 a replica"),
    ] = None,
    device: Annotated[str, Option(help="cpu, or a GPU such as cuda.")] = "cpu",
    cache_tokens: Annotated[
        int | None,
        Option(min=1, help="The room in each KV cache, for all chats.", show_default="2 GiB of it"),
    ] = None,
    max_requests: Annotated[int, Option(min=1, help="How many may run or wait at once.")] = 256,
    max_items: Annotated[int, Option(min=1, help="The most texts in a request.")] = 2048,
    max_tokens: Annotated[int, Option(min=1, help="The most input tokens in one.")] = 300_000,
    max_body: Annotated[str, Option(help="The size of a request that holds text.")] = "2MiB",
    max_upload: Annotated[str, Option(help="The size of one with files or tensors.")] = "25MiB",
    timeout: Annotated[str, Option(help="How long a request may take.")] = "5m",
    ray: Annotated[
        str | None, Option(help="Run on Ray Serve: local, auto, or a cluster's HOST:PORT.")
    ] = None,
    replicas: Annotated[int, Option(min=1, help="How many copies run on Ray.")] = 1,
) -> None:
    """Answer HTTP requests, as OpenAI's API and Text Embeddings Inference do.

    It needs the serve extra, and no PyTorch. Ctrl-C or SIGTERM ends it, once what it has accepted
    is answered.
    """
    from blockwright.serving import Limits, create_app, launch, ray_application, server

    if replicas > 1 and not ray:
        raise ValueError("--replicas needs --ray; without it, one process uses all the cores")
    if ray and not port:
        raise ValueError("with --ray, give a --port other than 0")
    limits = Limits(
        max_requests=max_requests,
        max_items=max_items,
        max_tokens=max_tokens,
        max_body_bytes=options.parse_bytes(max_body, "--max-body"),
        max_upload_bytes=options.parse_bytes(max_upload, "--max-upload"),
        timeout=options.parse_duration(timeout, "--timeout"),
    )
    given: Any = [x if Path(x).exists() or "=" not in x else tuple(x.split("=", 1)) for x in files]
    named = launch.name_files(given)
    settings: Any = {"device": device, "api_key": api_key, "truncate": truncate, "limits": limits}
    settings["cache_tokens"] = cache_tokens
    app = create_app(named, threads=threads, **settings)  # on Ray too, to refuse a bad file at once
    if api_key is None and not server.is_loopback(host):
        announce(f"warning: with no --api-key, anyone who can reach {host} can use these models")
    for name in app.state.catalog.models:
        announce(f"Serving {name}")
    if ray:
        del app
        application = ray_application(named, replicas=replicas, threads=threads or 1, **settings)
        server.run_on_ray(application, ray, host, port, announce)
    else:
        server.run_app(app, host, port, limits.timeout, announce)
