"""`blockwright run`"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from blockwright.cli import gpu_options
from blockwright.cli.model_options import Prompts
from blockwright.cli.output import counter, errors
from blockwright.cli.text_options import Delimiter, Encoding, Header, Quotes, TextColumns, announce
from blockwright.core.files import check_writable, refuse_to_replace
from blockwright.formats.texts import Columns

_ADDRESS = re.compile(r"auto|local|.+://.+|[^/]+:\d+")


class RunCommand(TyperCommand):
    """Lets --ray stand without its address, which Typer's options cannot."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rewritten = list(args)
        for index, (before, word, after) in enumerate(
            zip(["", *args], args, [*args[1:], ""], strict=False)
        ):
            if (
                word == "--ray"
                and before not in ("--text", "--pair")
                and not _ADDRESS.fullmatch(after)
            ):
                rewritten[index] = "--ray=local"
        return super().parse_args(ctx, rewritten)


def run(
    file: Annotated[Path, typer.Argument(help="A .bwx program.")],
    input: Annotated[
        Path | None,
        typer.Argument(
            help="Text, CSV, TSV or JSON; a picture, a recording, or one folder of them; npz, "
            "safetensors, BTF or TFRecord."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A .jsonl, .csv, .npz, .safetensors, .btf, .tfrecord or .tfrecord.gz file. "
            "For a recording, also .srt or .vtt.",
            show_default="JSON Lines, printed",
        ),
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="A text to run on. Repeat it for several.")
    ] = None,
    pair: Annotated[list[str] | None, typer.Option(help="The second text for each --text.")] = None,
    prompt_name: Annotated[
        str | None,
        typer.Option(
            help='Which of the model\'s prompts to put before each text, or "" for none.',
            show_default="the model's default",
        ),
    ] = None,
    prompt: Prompts = None,
    truncate_dim: Annotated[
        int | None, typer.Option(min=1, help="Keep only this many numbers of each embedding.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Also give a classifier's best labels, as top.")
    ] = None,
    candidate_label: Annotated[
        list[str] | None,
        typer.Option(help="A label for an NLI model to choose from. Repeat it for each."),
    ] = None,
    hypothesis_template: Annotated[
        str | None,
        typer.Option(
            help="The sentence that stands for a candidate label.",
            show_default="This example is {}.",
        ),
    ] = None,
    multi_label: Annotated[
        bool, typer.Option("--multi-label", help="Score each candidate label on its own.")
    ] = False,
    aggregation: Annotated[
        str | None,
        typer.Option(
            help="How tokens become entities: simple; first, max or average, for whole words; "
            "or none.",
            show_default="simple",
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The most tokens that T5 or BART writes.", show_default="256"),
    ] = None,
    language: Annotated[
        str | None,
        typer.Option(help="The code of a recording's language.", show_default="detected"),
    ] = None,
    translate: Annotated[
        bool, typer.Option("--translate", help="Write a recording down in English.")
    ] = False,
    timestamps: Annotated[
        bool,
        typer.Option("--timestamps", help="Also give a recording's segments, with their times."),
    ] = False,
    batch_size: Annotated[int, typer.Option(min=1, help="The most records in a request.")] = 32,
    threads: Annotated[
        int | None,
        typer.Option(min=1, help="Threads to use.", show_default="all; with --ray, 1 a worker"),
    ] = None,
    device: gpu_options.Device = "cpu",
    dtype: gpu_options.ProgramDType = "float32",
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="[ADDRESS]",
            help="Share the work out with Ray: at HOST:PORT or auto, or else on this machine.",
        ),
    ] = None,
    text_column: TextColumns = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="A column of INPUT to copy into the results, as its id is. Repeat it for several.",
        ),
    ] = None,
    encoding: Encoding = None,
    header: Header = None,
    delimiter: Delimiter = None,
    quotes: Quotes = None,
    answers_only: Annotated[
        bool,
        typer.Option("--answers-only", help="Give labels, scores or entities without the logits."),
    ] = False,
    coo: Annotated[
        bool, typer.Option("--coo", help="Write a .btf output in its sparse form, as coordinates.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Only time each operator, on the first record.")
    ] = False,
    trace: Annotated[
        Path | None, typer.Option(help="As --profile, and write a Chrome trace to this .json file.")
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option("--json", help="With --text or pictures, print every output too."),
    ] = False,
) -> None:
    """Run an exported program on a file, pictures or some text. On the CPU it needs no PyTorch.

    At a bad record it stops with exit status 2, and keeps the results before it.
    Ctrl-C and SIGTERM keep them too, and exit with 130 and 143.
    """
    from blockwright.formats import records
    from blockwright.jit import kernel, target
    from blockwright.runtime import load, ray_cluster, ray_data
    from blockwright.runtime.truncation import describe_cuts
    from blockwright.tasks.base import RunOptions
    from blockwright.tasks.files import scoring
    from blockwright.tasks.files.inputs import ItemReader
    from blockwright.tasks.files.results import ResultFile
    from blockwright.tasks.programs import ProgramModel, add_prompts

    if (input is None) == (not text):
        raise ValueError("give an INPUT file or --text" + ", and not both" * bool(text))
    if input is not None and not input.suffix and not os.path.exists(input):
        raise ValueError(f"there is no file {str(input)!r}; to run on a text, give it as --text")
    if pair and len(pair) != len(text or ()):
        raise ValueError("give one --pair for each --text")
    if input is not None and input.suffix.lower() == ".bwx":
        raise ValueError(f"{input} is a program; give the program first, and then its INPUT")
    columns = Columns(tuple(text_column or ()), (), encoding, header, delimiter, quotes)
    if text and (keep or columns != Columns()):
        raise ValueError(
            "--text-column, --keep, --encoding, --header, --delimiter and --quotes are for an "
            "INPUT file, and not for --text"
        )
    if (profile or trace) and (output or as_json):
        raise ValueError("--profile and --trace give timings only, and take no --output or --json")
    if ray is not None and device != "cpu":
        raise ValueError("--ray shares the work among CPUs, and takes no --device")
    for source in (file, input):
        refuse_to_replace(source, output, trace)
    if trace is not None:
        check_writable(trace, ".json")
    # Otherwise a bad BLOCKWRIGHT_ISA or BLOCKWRIGHT_DEBUG is blamed on the first record.
    if device == "cpu":
        target.current()
    kernel.debug_level()
    result_file, program = (
        ResultFile(output, coo),
        load(file, threads=threads, device=device, dtype=dtype),
    )
    program = add_prompts(program, prompt or (), [prompt_name or ""])
    if prompt_name is not None:
        program = program.with_prompt(prompt_name or None)

    def map_on_ray(items: Iterable[Any], size: int) -> Iterator[Any]:
        return ray_data.map_items(program, items, size, threads or 1)

    model = ProgramModel(program, batch_size, None if ray is None else map_on_ray)
    options = RunOptions(
        *(truncate_dim, top_k, candidate_label, hypothesis_template, multi_label, aggregation),
        *(max_new_tokens, language, translate, timestamps or result_file.holds_subtitles),
    )
    scoring.check_output(model, result_file, is_on_ray=ray is not None)
    if answers_only and result_file.format not in ("jsonl", "csv"):
        raise ValueError("--answers-only is for a .jsonl or .csv output")
    scoring.check_options(model.task, options)
    texts = list(zip(text or (), *[pair] * bool(pair), strict=True))
    reader = ItemReader(program, input or texts, columns, keep or (), announce)
    if ray is not None and (profile or trace or input is None):
        raise ValueError("--ray is for an INPUT file, and not for --text, --profile or --trace")
    if profile or trace:
        timings = scoring.profile_first_item(program, reader)
        print(timings.table())
        if trace:
            timings.save_trace(trace)
    elif (texts or (reader.is_one_recording and not timestamps)) and output is None and not as_json:
        for answer in model.task.answer_items(model, reader.items, options):
            first = model.task.summarize(answer)
            is_word = isinstance(first, str) and first.isprintable()
            print(first if is_word else json.dumps(records.as_json(first)))
    else:
        with ExitStack() as stack:
            stdout = sys.stdout
            if ray is not None:
                # Ray prints its notices, such as a worker's death, where the results go.
                stack.enter_context(redirect_stdout(sys.stderr))
                stack.enter_context(ray_cluster.connect_quietly(ray))
            results = model.task.answer_items(model, reader.items, options)
            # In a terminal, a picture's label would be lost among its thousand logits.
            if answers_only or (reader.is_of_files and output is None and not as_json):
                results = map(scoring.drop_outputs, results)
            on_result = stack.enter_context(counter("records"))
            count = scoring.write_results(program, reader, results, result_file, on_result, stdout)
        if blank := reader.tokenless_count:
            announce(f"Blank texts make no tokens, so {blank:,} of the results are NaN")
        if output is not None:
            errors.print(f"Wrote {count:,} result{'s' * (count != 1)} to {output}", soft_wrap=True)
    if cut := program.truncated_texts:
        announce(describe_cuts(cut))
