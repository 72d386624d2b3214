"""Delaying changes of the catalog or of membership, so that others overtake them."""

import asyncio


def hold_changes(kind, *states):
    """As a slow link would, on their way from these copies to the leader.

    Returns the list of those held, and the event that lets them go.
    """
    held, release = [], asyncio.Event()
    for state in states:

        async def change(command, *arguments, change=state.change, **options):
            if command.kind == kind:
                held.append(command)
                await release.wait()
            return await change(command, *arguments, **options)

        state.change = change
    return held, release
