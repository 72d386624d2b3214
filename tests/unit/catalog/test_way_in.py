"""An administrator who has no password cannot log in, and so is no way into the cluster."""

import pytest

from broker.catalog import commands
from broker.protocol.errors import PreconditionFailed
from broker.records import flatten

# Each command that can shut `admin` out, under the kind that it has in a log of format 1.
LOCKOUTS = {
    "delete_user": commands.DeleteUser("admin"),
    "set_tags": commands.set_tags("admin", []),
    "set_password": commands.SetPassword("admin", ""),
    "clear_permission": commands.ClearPermission("admin", "/"),
    "delete_vhost": commands.DeleteVhost("/"),
}
REPLACEMENT = commands.replace_user("admin", "hash", "deputy", "new")  # Format 1 lacks it.


@pytest.fixture(autouse=True)
def deputy(driver):
    driver.apply(commands.add_user("deputy", "", ["administrator"]))
    driver.apply(commands.add_vhost("spare", None, "deputy"))


@pytest.mark.parametrize("command", [*LOCKOUTS.values(), REPLACEMENT], ids=lambda it: it.kind)
def test_the_last_administrator_with_a_password_stays(driver, command):
    before = driver.catalog.dump()
    with pytest.raises(PreconditionFailed, match="no administrator"):
        driver.apply(command)
    assert driver.catalog.dump() == before
    driver.apply(commands.SetPassword("deputy", "hash"))
    before = driver.catalog.dump()
    driver.apply(command)
    assert driver.catalog.dump() != before


@pytest.mark.parametrize("kind", LOCKOUTS)
def test_a_command_of_format_1_that_succeeded_does_so_again(driver, kind):
    before = driver.catalog.dump()
    driver.apply((kind, *flatten(LOCKOUTS[kind])[1:]))
    assert driver.catalog.dump() != before


@pytest.mark.parametrize("kind", sorted(LOCKOUTS.keys() - {"set_password"}))
def test_a_command_of_format_1_that_failed_does_so_again(driver, kind):
    driver.apply(commands.set_tags("deputy", []))
    with pytest.raises(PreconditionFailed, match="no administrator"):
        driver.apply((kind, *flatten(LOCKOUTS[kind])[1:]))
