"""The entry point: finds the command, and turns every expected failure into one line."""

import importlib
import logging
import re
import sys
from typing import NoReturn

import click

from broker import __version__
from broker.protocol.errors import BrokerError

from .output import plain

# Each is a module here that holds a command of the same name, imported only when it is wanted.
_COMMANDS = (
    "start",
    "cluster",
    "demo",
    "status",
    "node",
    "queue",
    "publish",
    "consume",
    "bench",
    "policy",
    "exchange",
    "binding",
    "vhost",
    "user",
    "connection",
    "definitions",
    "backup",
    "restore",
    "migrate",
)
_INTERRUPTED = 130


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f".{cmd_name}", __package__)
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="mini-broker %(version)s")
def broker() -> None:
    """A clustered message broker with classic, mirrored and quorum queues.

    \b
    See it survive a crash:  broker demo
    Run a local cluster:     broker cluster up
    Then, in another shell:  broker queue declare orders --type quorum
                             broker publish orders hello
                             broker consume orders --count 1
    """


def main() -> NoReturn:
    # The client logs what it also raises, and a failure is to be a single line.
    logging.getLogger("broker.client").addHandler(logging.NullHandler())
    try:
        sys.exit(broker.main(prog_name="broker", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "broker"
        cause = re.sub(r"\n\t?", " ", error.format_message())
        _fail(f"{cause} (see '{command} --help')", error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        sys.exit(_INTERRUPTED)
    except UnicodeEncodeError:
        _fail("a name or an argument is not valid text in this terminal's encoding")
    except OverflowError:
        _fail("a whole number must fit in 64 bits")
    except (BrokerError, OSError, ValueError) as error:
        _fail(str(error) or type(error).__name__)


def _fail(cause: str, exit_code: int = 1) -> NoReturn:
    # A usage error may quote a URL that was given in the wrong place.
    cause = re.sub(r"(://[^:/\s]*):\S*@", r"\1:***@", cause)
    click.echo(f"Error: {plain(cause)}", err=True)
    sys.exit(exit_code)
