"""`bw.optimize`"""

import os
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from blockwright.core.arguments import as_int, as_number
from blockwright.core.extras import require
from blockwright.core.files import PathLike
from blockwright.formats import options
from blockwright.formats.texts import Columns
from blockwright.workflows.optimizing.report import OptimizeReport
from blockwright.workflows.optimizing.settings import OptimizeSettings


def optimize(
    model: str | PathLike,
    data: PathLike | Sequence[PathLike] | None,
    path: PathLike,
    *,
    max_drop: str | float = "1%",
    time: str | float = "30m",
    eval: PathLike | None = None,
    keep: PathLike | None = None,
    text_columns: Sequence[str] = (),
    label_columns: Sequence[str] = (),
    encoding: str | None = None,
    split: str | None = None,
    candidates: int = 100,
    prompts: Sequence[str] = (),
    max_length: int | None = None,
    revision: str | None = None,
    device: str | None = None,
    cascade: bool = True,
) -> OptimizeReport:
    """Write the fastest `.bwx` file of a Hugging Face model that stays within a quality budget.

    It tries narrower types, and removes heads, neurons and whole layers of an encoder, which it
    then trains to answer as the original does. Every candidate is exported, and is timed and judged
    as a file. `path` holds the best so far, so it is valid after an interruption, and the same call
    then resumes. It needs the `[hf]` extra.

    Args:
        model: A model's name on the Hugging Face hub, or its folder.
        data: A file or folder of typical input, in any form that `blockwright evaluate` reads. It
            needs no labels. In a list of them, those after the first only train. With None, nothing
            is pruned.
        path: The `.bwx` file to write.
        max_drop: The most quality to lose, such as "1%" or 0.01. That is one point of an accuracy,
            an F1 or an nDCG@10, and one hundredth of a perplexity.
        time: The whole wall time, such as "30m", or a number of seconds.
        eval: The test set, for the final figure. The default is a held-out part of `data`.
        keep: A new folder, in which to save the PyTorch model too. `bw.load` reads it.
        text_columns, label_columns: The names of a table's columns, if they are not detected.
        encoding: That of the files of text, if it is not UTF-8.
        split, candidates: For a BEIR folder as `eval`, which judgements count, and how many of
            BM25's documents a reranker orders for each query.
        prompts: What goes before each text, as `--prompt` takes them.
        max_length: The most tokens in a text. The default is the model's limit.
        revision: The branch, tag or commit of a model on the hub.
        device: Where pruning and training run. The default is a GPU if there is one. Files are
            always measured on the CPU.
        cascade: Whether the file may hold a small model, and a larger one for the items that a
            classifier or a tagger is not sure of, or for an embedder's queries. With `keep`, it
            never does.

    Returns:
        A report of every candidate, and of the chosen one's quality on the test set.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an option is wrong, if the model cannot be exported, or if an interrupted run
            for `path` had other settings.
        FormatError: If the data cannot be read.
    """
    began = monotonic()
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"model must be a name or a folder, got {type(model).__name__}; save it first"
        )
    files = [data] if isinstance(data, str | os.PathLike) else data or ()
    if any(isinstance(given, str) for given in (text_columns, label_columns, prompts)):
        raise TypeError("text_columns, label_columns and prompts must be lists, got one text")
    seconds = (
        options.parse_duration(time, "time") if isinstance(time, str) else as_number(time, "time")
    )
    settings = OptimizeSettings(
        os.fspath(model),
        tuple(map(Path, files)),
        Path(path),
        options.parse_share(str(max_drop), "max_drop"),
        seconds,
        None if eval is None else Path(eval),
        None if keep is None else Path(keep),
        Columns(tuple(text_columns), tuple(label_columns), encoding),
        split,
        as_int(candidates, "candidates", 1),
        prompts=tuple(prompts),
        max_length=max_length,
        revision=revision,
        device=device,
        cascade=cascade,
    )
    require("transformers", extra="hf", purpose="blockwright.optimize")
    from blockwright.workflows.optimizing.job import run_optimize

    return run_optimize(settings, began)
