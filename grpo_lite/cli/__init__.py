"""The `grpo-lite` command. Nothing else imports this package."""

import os
import sys

from grpo_lite.base.errors import InputError, explain
from grpo_lite.base.wording import on_command_line
from grpo_lite.cli.commands import app
from grpo_lite.display.output import fail, set_up_output


def main() -> None:
    set_up_output()
    try:
        with on_command_line():
            app(prog_name="grpo-lite")
    except Exception as error:
        if os.environ.get("GRPO_LITE_DEBUG"):
            raise
        fail(explain(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
