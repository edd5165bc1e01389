"""The `stopline` command. Results go to stdout, and everything else to stderr."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from stopline.cli.parser import parse, wants_json
from stopline.cli.report import Report
from stopline.runs.perform import as_fault
from stopline.tools.invoke import STUCK
from stopline.workflows.lint import warn_of_unjournaled_effects


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    report = Report(as_json=wants_json(arguments))
    try:
        options = parse(arguments)
        report.take_stdout()
        warn_of_unjournaled_effects()
        code = options.command(options, report)
    except KeyboardInterrupt:
        code = 130
    except Exception as error:
        code = report.error(as_fault(error).error)
    if STUCK:  # Python would wait for their threads, perhaps for ever
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)
