"""Operations by name, for protocols that carry a name and a map of arguments.

An operation is a coroutine function of a session and keywords. Its signature is its schema: what
arrives is checked against the annotations, so the function can trust their types.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from broker.catalog.names import quoted
from broker.node.access.session import Session
from broker.protocol.checks import checked
from broker.protocol.errors import PreconditionFailed

_Function = TypeVar("_Function", bound=Callable[..., Awaitable[Any]])


class _Operation(NamedTuple):
    function: Callable[..., Awaitable[Any]]
    parameters: Mapping[str, inspect.Parameter]
    http_only: bool


# Filled while the package is imported, and constant from then on.
_OPERATIONS: dict[str, _Operation] = {}


def operation(name: str, *, http_only: bool = False) -> Callable[[_Function], _Function]:
    """Unless `http_only`, native clients can call it, so its name and arguments are public."""

    def register(function: _Function) -> _Function:
        assert name not in _OPERATIONS, name
        _session, *parameters = inspect.signature(function, eval_str=True).parameters.items()
        _OPERATIONS[name] = _Operation(function, dict(parameters), http_only)
        return function

    return register


async def perform(session: Session, name: str, arguments: Mapping[str, Any]) -> Any:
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
    return await function(session, **arguments)
