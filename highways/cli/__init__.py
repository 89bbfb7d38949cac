"""The `highways` command. JAX loads only once a command runs, so that --help and --version answer at once."""

import gc
import os
import sys
from collections.abc import Sequence

import highways


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if "--version" in arguments:
        print(f"highways {highways.__version__}")
        return 0

    import tyro

    from highways.cli.flow import Flow
    from highways.cli.plot import Plot
    from highways.cli.train import Train

    command = tyro.cli(
        Flow | Train | Plot,
        prog="highways",
        description=f"{highways.__doc__} --version prints the version.",
        args=arguments or ["--help"],
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
    gc.set_threshold(100_000)  # tracing and drawing make millions of small objects
    sys.path.append(os.getcwd())  # for package.module:factory
    try:
        command.run()
    except Exception as error:
        if os.environ.get("HIGHWAYS_TRACEBACK"):
            raise
        expected = isinstance(error, ValueError | TypeError | OSError)
        message = error if expected else f"{type(error).__name__}: {error} (HIGHWAYS_TRACEBACK=1 shows where)"
        print(f"highways: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("highways: interrupted.", file=sys.stderr)
        return 130
    return 0
