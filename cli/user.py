"""`broker user`: accounts and their permissions."""

import sys
from typing import Any

import click

from broker.client import Client

from .limits import limit_commands
from .options import with_client
from .output import Report, listing


@click.group(commands=limit_commands("user", "max-connections", "max-channels"))
def user() -> None:
    """Manage users, their tags, permissions and limits."""


def _ask_unless_given(_: click.Context, __: click.Parameter, password: str | None) -> str:
    """An argument shows in `ps` and in the shell's history, so there are two other ways."""
    if password is not None:
        return password
    if sys.stdin is None:
        raise click.BadParameter("give it as an argument, since standard input is closed")
    if sys.stdin.isatty():
        return str(click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))
    if password := sys.stdin.buffer.readline().decode("utf-8-sig").rstrip("\r\n"):
        return password
    raise click.BadParameter("give it as an argument or on standard input")


_password_argument = click.argument("password", required=False, callback=_ask_unless_given)
_vhost_option = click.option("--vhost", help="Where it applies. [default: the URL's]")


@user.command()
@click.argument("name")
@_password_argument
@click.option("--tag", "tags", multiple=True, help="Such as administrator. Repeatable.")
@with_client
async def add(client: Client, name: str, password: str, tags: tuple[str, ...]) -> Report:
    """Add a user, who has no permissions at first.

    Without PASSWORD it is asked for, or read from standard input.
    """
    await client.call("user.add", name=name, password=password, tags=tags)
    return Report({"name": name, "tags": tags}, [f"Added the user {name}"])


@user.command("list")
@with_client
async def list_users(client: Client) -> Report:
    """List the users and their tags."""
    return listing(await client.call("user.list"), "name", "tags")


@user.command()
@click.argument("name")
@with_client
async def delete(client: Client, name: str) -> Report:
    """Delete a user and close their connections."""
    await client.call("user.delete", name=name)
    return Report({"name": name}, [f"Deleted the user {name}"])


@user.command("set-password")
@click.argument("name")
@_password_argument
@with_client
async def set_password(client: Client, name: str, password: str) -> Report:
    """Change a user's password.

    Without PASSWORD it is asked for, or read from standard input.
    """
    await client.call("user.set_password", name=name, password=password)
    return Report({"name": name}, [f"Changed the password of {name}"])


@user.command("set-tags")
@click.argument("name")
@click.argument("tags", nargs=-1)
@with_client
async def set_tags(client: Client, name: str, tags: tuple[str, ...]) -> Report:
    """Replace a user's tags: administrator, policymaker, monitoring, management."""
    await client.call("user.set_tags", name=name, tags=tags)
    return Report({"name": name, "tags": tags}, [f"Set the tags of {name}"])


@user.command("set-permissions")
@click.argument("user")
@click.argument("configure")
@click.argument("write")
@click.argument("read")
@_vhost_option
@with_client
async def set_permissions(client: Client, **fields: Any) -> Report:
    """Say which queues and exchanges a user may use in a vhost.

    CONFIGURE, WRITE and READ are regular expressions (RE2) for names. An empty one allows none.

    \b
    broker user set-permissions shop '^orders' '.*' '.*' --vhost prod
    """
    fields["vhost"] = await client.call("permission.set", **fields)
    return Report(fields, [f"Set the permissions of {fields['user']} in {fields['vhost']}"])


@user.command("clear-permissions")
@click.argument("user")
@_vhost_option
@with_client
async def clear_permissions(client: Client, **fields: Any) -> Report:
    """Shut a user out of a vhost."""
    fields["vhost"] = await client.call("permission.clear", **fields)
    return Report(fields, [f"Cleared the permissions of {fields['user']} in {fields['vhost']}"])


@user.command("list-permissions")
@with_client
async def list_permissions(client: Client) -> Report:
    """List every user's permissions in every vhost."""
    permissions = await client.call("permission.list")
    return listing(permissions, "user", "vhost", "configure", "write", "read")


@user.command("set-topic-permissions")
@click.argument("user")
@click.argument("exchange")
@click.argument("write")
@click.argument("read")
@_vhost_option
@with_client
async def set_topic_permissions(client: Client, **fields: Any) -> Report:
    """Limit the routing keys that a user may use on a topic exchange.

    WRITE is a regular expression (RE2) for the keys to publish with, and READ for those to bind
    with. In both, {username} and {vhost} stand for those names.

    \b
    broker user set-topic-permissions shop amq.topic '^{username}[.]' '.*'
    """
    fields["vhost"] = await client.call("topic_permission.set", **fields)
    return Report(
        fields, ["Set the topic permissions of {user} on {exchange} in {vhost}".format(**fields)]
    )


@user.command("clear-topic-permissions")
@click.argument("user")
@click.argument("exchange", required=False)
@_vhost_option
@with_client
async def clear_topic_permissions(client: Client, **fields: Any) -> Report:
    """Let a user use any routing key on EXCHANGE, or without it, on every exchange."""
    fields["vhost"] = await client.call("topic_permission.clear", **fields)
    return Report(fields, ["Cleared the topic permissions of {user} in {vhost}".format(**fields)])


@user.command("list-topic-permissions")
@with_client
async def list_topic_permissions(client: Client) -> Report:
    """List every user's topic permissions in every vhost."""
    permissions = await client.call("topic_permission.list")
    return listing(permissions, "user", "vhost", "exchange", "write", "read")
