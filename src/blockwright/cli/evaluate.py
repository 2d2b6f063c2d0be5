"""`blockwright evaluate`"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from blockwright.cli import gpu_options
from blockwright.cli.model_options import Prompts
from blockwright.cli.output import JsonFlag, counter, print_json, print_wide
from blockwright.cli.text_options import (
    Delimiter,
    Encoding,
    Header,
    Quotes,
    TextColumns,
    announce,
    label_option,
)
from blockwright.formats.texts import Columns


def _format_score(score: Mapping[str, Any], is_share: bool, sign: str = "") -> str:
    numbers = (
        f"{100 * number:{sign}.2f}" if is_share else f"{number:{sign}.4f}"
        for number in (score["value"], *score["interval"])
    )
    return "{}{unit} ({} to {})".format(*numbers, unit="%" * (is_share and not sign))


def _as_text(result: Mapping[str, Any], file: Path, against: Path | None) -> Iterator[object]:
    from blockwright.bench.report.tables import make_table

    if result["quality"]:
        table = make_table("", "", str(file), *([str(against), "difference"] if against else []))
        for row in result["quality"]:
            cells = [_format_score(row, row["is_share"])]
            if against:
                cells.append(_format_score(row["against"], row["is_share"]))
                cells.append(_format_score(row["difference"], row["is_share"], "+"))
            table.add_row(row["measure"], *cells)
        yield table
    if result["agreement"]:
        table = make_table("", "", f"agreement with {against}")
        for row in result["agreement"]:
            table.add_row(row["measure"], _format_score(row, row["is_share"]))
        yield table
    yield "On {examples:,} {unit}, with {confidence:.0%} bootstrap intervals.".format(**result)


def evaluate(
    file: Annotated[Path, typer.Argument(help="A .bwx program.")],
    data: Annotated[
        Path,
        typer.Option(
            help="A table or text, a BEIR folder, CoNLL, SQuAD's JSON, or a folder of pictures."
        ),
    ],
    against: Annotated[
        Path | None, typer.Option(help="Another .bwx to compare with. That needs no labels.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Score only this many examples.", show_default="all")
    ] = None,
    prompt: Prompts = None,
    split: Annotated[
        str | None, typer.Option(help="Which judgements of a BEIR folder.", show_default="test")
    ] = None,
    candidates: Annotated[
        int, typer.Option(min=1, help="How many of BM25's documents a reranker orders.")
    ] = 100,
    window: Annotated[
        int, typer.Option(min=2, help="How many tokens a language model reads at once.")
    ] = 512,
    text_column: TextColumns = None,
    label_column: Annotated[list[str] | None, label_option("--data")] = None,
    encoding: Encoding = None,
    header: Header = None,
    delimiter: Delimiter = None,
    quotes: Quotes = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads to use.", show_default="all")
    ] = None,
    device: gpu_options.Device = "cpu",
    dtype: gpu_options.ProgramDType = "float32",
    as_json: JsonFlag = False,
) -> None:
    """Measure a program's quality by its task's usual measure. On the CPU it needs no PyTorch."""
    from blockwright.runtime import load
    from blockwright.runtime.truncation import describe_cuts
    from blockwright.tasks.datasets import DataOptions
    from blockwright.tasks.files import evaluation
    from blockwright.tasks.programs import add_prompts
    from blockwright.tasks.vectors import DOCUMENT_PROMPTS, QUERY_PROMPTS

    used = QUERY_PROMPTS + DOCUMENT_PROMPTS if data.is_dir() else ()
    program, *others = (
        add_prompts(load(path, threads=threads, device=device, dtype=dtype), prompt or (), used)
        for path in (file, *filter(None, [against]))
    )
    names = tuple(text_column or ()), tuple(label_column or ())
    columns = Columns(*names, encoding, header, delimiter, quotes)
    if split is not None and not data.is_dir():
        raise ValueError("--split is for a BEIR folder")
    options = DataOptions(columns, limit=limit, split=split, candidates=candidates, window=window)
    dataset = evaluation.read_dataset(program, data, options)
    announce(dataset.summary)
    if not dataset.quality and against is None:
        raise ValueError(
            f"{data} has no labels that this model can be scored on; to measure its agreement "
            "with another file, give --against"
        )
    with counter("items") as on_result:
        result = evaluation.evaluate(
            program, dataset, next(iter(others), None), on_result
        ).as_json()
    if cut := program.truncated_texts:
        announce(describe_cuts(cut))
    print_json(result) if as_json else print_wide(_as_text(result, file, against))
