"""`blockwright doctor`"""

from blockwright.cli.output import JsonFlag, print_json, results


def doctor(as_json: JsonFlag = False) -> None:
    """Show the CPU, the target, the threads, the kernel cache and the libraries' versions."""
    from blockwright.bench.machine import environment

    facts = environment.describe()
    if as_json:
        print_json(facts)
        return
    for heading, text in environment.as_rows(facts):
        results.print(f"{heading:<14}{text}", soft_wrap=True)
