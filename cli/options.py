"""Options that several commands share, and the wrapper that connects a command to a node."""

import asyncio
import functools
import json
import math
import signal
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from broker.client import connect
from broker.client.url import DEFAULT_URL, parse_url

from .output import Report

T = TypeVar("T")

QUEUE_TYPES = click.Choice(["classic", "mirrored", "quorum"])


def _checked_url(context: click.Context, _: click.Parameter, url: str) -> str:
    try:
        parse_url(url)
    except ValueError as error:
        is_variable = context.get_parameter_source("url") is ParameterSource.ENVIRONMENT
        source = "the variable BROKER_URL" if is_variable else "--url"
        raise click.ClickException(f"{source}: {error}") from None
    return url


url_option = click.option(
    "--url",
    callback=_checked_url,
    envvar="BROKER_URL",
    default=DEFAULT_URL,
    metavar="URL",
    show_default=True,
    show_envvar=True,
    help="broker://USER:PASSWORD@HOST:PORT[,HOST:PORT...]/VHOST, or brokers:// for TLS.",
)
ca_file_option = click.option(
    "--ca-file",
    envvar="BROKER_CA_FILE",
    metavar="FILE",
    show_envvar=True,
    help="The authorities to trust for brokers://, in place of the system's.",
)
remote_ca_file_option = click.option(
    "--remote-ca-file",
    metavar="FILE",
    help="The authorities to trust for the other broker, in place of the system's.",
)
follow_option = click.option(
    "--follow", is_flag=True, help="Keep moving new messages until Ctrl-C."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Seconds(click.types.FloatParamType):
    name = "seconds"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        seconds: float = super().convert(value, param, ctx)
        if not 0 < seconds < math.inf:
            self.fail("must be a number of seconds above 0", param, ctx)
        return seconds


def pairs_option(flag: str, name: str, purpose: str) -> Callable[[Any], Any]:
    """A repeatable KEY=VALUE option, which reaches the command as a dict."""
    return click.option(
        flag,
        name,
        multiple=True,
        metavar="KEY=VALUE",
        callback=_parse_pairs,
        help=f"{purpose} Repeatable. A value is read as JSON if it is JSON, else as text.",
    )


def _parse_pairs(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    parsed = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        try:
            parsed[key] = json.loads(text, parse_constant=str)
        except ValueError:
            parsed[key] = text
    return parsed


def interrupt_on_termination() -> None:
    """Make `kill` and a closed terminal act as Ctrl-C does, so that clean-up runs."""

    def interrupt(*_: object) -> None:
        signal.raise_signal(signal.SIGINT)

    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, interrupt)


def with_client(command: Callable[..., Awaitable[Report]]) -> Callable[..., None]:
    """Add the shared options, call the command with a connected client, and print its report."""

    @url_option
    @ca_file_option
    @json_option
    @functools.wraps(command)
    def run(url: str, ca_file: str | None, as_json: bool, **arguments: Any) -> None:
        async def connect_and_call() -> Report:
            async with connect(url, ca_file=ca_file) as client:
                return await command(client, **arguments)

        run_interruptibly(connect_and_call()).show(as_json)

    return run


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    interrupt_on_termination()
    return asyncio.run(work)
