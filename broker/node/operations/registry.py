"""Operations by name, for protocols that carry a name and a map of arguments.

An operation is a coroutine function of a session and keywords. Its signature is its schema: what
arrives is checked against the annotations, so the function can trust their types.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from broker.catalog.names import quoted
from broker.node.access.session import Session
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
        annotation = parameters[key].annotation
        if not _fits(value, annotation):
            wanted = inspect.formatannotation(annotation).replace("collections.abc.", "")
            raise PreconditionFailed(f"the argument '{key}' of {name} must be {wanted}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise PreconditionFailed(f"{name} needs the argument '{key}'")
    return await function(session, **arguments)


def _fits(value: object, annotation: Any) -> bool:
    origin, members = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Any:
        return True
    if origin in (Union, UnionType):
        return any(_fits(value, member) for member in members)
    if origin is Literal:
        return value in members
    if origin in (list, tuple, Sequence):
        return isinstance(value, list | tuple) and all(_fits(item, members[0]) for item in value)
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(
            _fits(key, members[0]) and _fits(item, members[1]) for key, item in value.items()
        )
    return type(value) is (origin or NoneType)
