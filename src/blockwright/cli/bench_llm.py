"""`blockwright bench llm FILE`"""

from pathlib import Path
from typing import Annotated

import typer

from blockwright.bench.models import GENERATING_CASES
from blockwright.cli.bench_output import BenchmarkOutput, OutputFiles, Rounds
from blockwright.cli.output import JsonFlag
from blockwright.cli.text_options import announce


def llm(
    files: Annotated[list[Path], typer.Argument(help="Exports of one model that generates.")],
    gguf: Annotated[
        list[Path] | None, typer.Option(help="The same model for llama.cpp. Repeat it for more.")
    ] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(help="The folder with llama-bench.", show_default="the PATH")
    ] = None,
    ctranslate2: Annotated[
        list[Path] | None, typer.Option(help="The same T5 or Whisper, converted for CTranslate2.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="A UTF-8 text for perplexity, or what T5 or Whisper is timed on."),
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{', '.join(GENERATING_CASES)}. Repeat it for more.", show_default="all"
        ),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompt.")] = 512,
    new_tokens: Annotated[int, typer.Option(min=1, help="How many tokens are decoded.")] = 128,
    depth: Annotated[int, typer.Option(min=1, help="The earlier tokens of the deep case.")] = 4096,
    windows: Annotated[int, typer.Option(min=1, help="Of 512 tokens, for perplexity.")] = 16,
    language: Annotated[str, typer.Option(help="What is spoken in the recordings.")] = "en",
    cache: Annotated[
        str | None, typer.Option(help="The KV cache's type.", show_default="the file's")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads for everyone.", show_default="all")
    ] = None,
    rounds: Rounds = 3,
    output: OutputFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Time exported language models beside llama.cpp, or T5 and Whisper beside CTranslate2.

    Without a FILE, `bench llm` is the suite's benchmark of a pruned PyTorch model.
    """
    from blockwright.bench.models import generating, generating_report, sequence_to_sequence
    from blockwright.bench.models.llama_peer import LlamaCpp
    from blockwright.tasks.datasets import DataOptions

    destination = BenchmarkOutput(output, as_json)
    if unknown := set(case or ()) - set(GENERATING_CASES):
        raise ValueError(
            f"--case must be one of {', '.join(GENERATING_CASES)}, got {min(unknown)!r}"
        )
    paths = [*files, *(gguf or ()), *(ctranslate2 or ())]
    if len({path.name for path in paths}) < len(paths):
        raise ValueError("the files must have different names, since those label the results")
    ours = [generating.OurGenerator(file, threads, cache) for file in files]
    model = ours[0].model
    if any(one.model.task is not model.task for one in ours):
        raise ValueError("the files must be exports of one model, but their tasks differ")
    if not ours[0].stepper.source_limit:
        if ctranslate2:
            raise ValueError(
                "--ctranslate2 is for T5 and Whisper; a language model's peer is --gguf"
            )
        peers = [LlamaCpp(file, llama_cpp, model.program.threads) for file in gguf or ()]
        lengths = generating.Lengths(prompt_tokens, new_tokens, depth, windows)
        cases = [name for name in GENERATING_CASES if not case or name in case]
        options = cases, lengths, data, rounds, lambda name: announce(f"Measuring: {name}")
        findings = list(generating.measure(ours, peers, *options))
    elif gguf or case or data is None:
        raise ValueError("T5 and Whisper need --data, and take neither --gguf nor --case")
    else:
        dataset = model.task.read_dataset(data, model.notes, DataOptions())
        announce(dataset.summary)
        models = {file: one.model for file, one in zip(files, ours, strict=True)}
        findings = list(
            sequence_to_sequence.measure(models, ctranslate2 or (), dataset, language, rounds)
        )
    destination.deliver(findings, generating_report.as_tables(findings, model.program.threads))
