"""Operations by name, and the one guard and the one audit that they all pass.

An operation is a coroutine function of the node's parts, a session and keywords. Its signature
is its schema: what arrives by name is checked against the annotations, so the function can trust
their types.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from broker.admin.audit import Audit, note, recorded
from broker.admin.parts import Admin
from broker.catalog.names import quoted
from broker.protocol.checks import checked
from broker.protocol.errors import PreconditionFailed
from broker.sessions.session import Session

_Function = TypeVar("_Function", bound=Callable[..., Awaitable[Any]])


class _Operation(NamedTuple):
    function: Callable[..., Awaitable[Any]]
    parameters: Mapping[str, inspect.Parameter]
    http_only: bool


# Filled while the package is imported, and constant from then on.
_OPERATIONS: dict[str, _Operation] = {}


def operation(
    name: str, *, http_only: bool = False, unguarded: bool = False, audit: Audit = Audit.EACH
) -> Callable[[_Function], _Function]:
    """Register an operation, and put it behind the guard, whoever calls it.

    The guard waits until the node's catalog is current, and then refuses a client that has left,
    since that client may have had the work done by another node and gone on. An operation is
    `unguarded` only if it must work on a node that is cut off: it changes nothing, or it manages
    the nodes themselves or their connections. Unless it is `http_only`, its name and arguments
    are public.

    Each call is logged with its user, address and arguments, unless `audit` says otherwise.
    """

    def register(function: _Function) -> _Function:
        @wraps(function)
        async def entry(admin: Admin, session: Session, **arguments: Any) -> Any:
            if not unguarded:
                await admin.metadata.lease.acquire()
                session.require_open()
            if audit is Audit.NONE:
                return await function(admin, session, **arguments)
            with recorded(session, name, arguments, audit):
                result = await function(admin, session, **arguments)
                if type(result) is int:
                    note(result=result)
                return result

        assert name not in _OPERATIONS, name
        _admin, _session, *parameters = inspect.signature(
            function, eval_str=True
        ).parameters.items()
        _OPERATIONS[name] = _Operation(entry, dict(parameters), http_only)
        return cast(_Function, entry)

    return register


async def perform(admin: Admin, session: Session, name: str, arguments: Mapping[str, Any]) -> Any:
    """Run an operation. An error here names arguments, never their values: some are secrets."""
    found = _OPERATIONS.get(name)
    if found is None or (found.http_only and session.protocol != "HTTP"):
        raise PreconditionFailed(f"unknown operation {quoted(name)}")
    function, parameters, _ = found
    for key, value in arguments.items():
        if key not in parameters:
            raise PreconditionFailed(f"{name} takes no argument {quoted(key)}")
        subject = f"the argument '{key}' of {name}"
        checked(value, parameters[key].annotation, subject, PreconditionFailed)
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise PreconditionFailed(f"{name} needs the argument '{key}'")
    return await function(admin, session, **arguments)
