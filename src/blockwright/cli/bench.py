"""`blockwright bench`"""

from typing import Any

import typer
from typer.core import TyperGroup

from blockwright.cli import (
    bench_attention,
    bench_gemm,
    bench_linear,
    bench_llm,
    bench_model,
    bench_serve,
    bench_suite,
)


class _SuiteByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from blockwright.bench.suite.catalog import CATALOG

        first, second = [*args, "", ""][:2]
        is_list = first != "suite" and (second in CATALOG or second.lower().endswith(".toml"))
        is_subcommand = first in (*self.commands, *ctx.help_option_names) and not is_list
        # Of the other subcommands, only gemm takes --full.
        is_subcommand &= first in ("suite", "gemm") or "--full" not in args
        is_subcommand &= first == "suite" or not any(arg.startswith("--preset") for arg in args)
        if first == "llm":
            is_subcommand = any(arg.endswith(".bwx") or arg == "--help" for arg in args)
        return super().parse_args(ctx, args if is_subcommand else ["suite", *args])


app = typer.Typer(
    cls=_SuiteByDefault,
    help="Measure this machine, or the speed of a file.\n\n"
    "`bench` alone runs the quick suite, and `bench compute memory -o today.json` runs some of it. "
    "`bench suite --help` lists its benchmarks and options. Each of the other commands below "
    "measures one thing in depth.",
)
app.command()(bench_suite.suite)
app.command()(bench_model.model)
app.command()(bench_linear.linear)
app.command()(bench_gemm.gemm)
app.command()(bench_attention.attention)
app.command()(bench_llm.llm)
app.command()(bench_serve.serve)
