"""`blockwright doctor`"""

from blockwright.cli.output import JsonFlag, print_json, results
from blockwright.core.errors import CheckFailedError


def doctor(as_json: JsonFlag = False) -> None:
    """Show the CPU, the target, the threads, the kernel cache and the libraries' versions.

    The exit status is 1 if the system does not let kernels run.
    """
    from blockwright.bench.machine import environment

    facts = environment.describe()
    if as_json:
        print_json(facts)
    else:
        for heading, text in environment.as_rows(facts):
            results.print(f"{heading:<13} {text}", soft_wrap=True)
    if facts["execution_denied"]:
        raise CheckFailedError("no CPU kernel can run here, as executable memory is denied")
