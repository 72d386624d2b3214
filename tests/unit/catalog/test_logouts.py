from broker.catalog import commands
from broker.catalog.catalog import Catalog
from broker.catalog.logouts import LOGOUTS_KEPT
from tests.unit.catalog.driver import through_msgpack


def test_a_logout_holds_however_many_follow_and_ends_no_other_user_s_login(driver):
    began = driver.index
    for number in range(3 * LOGOUTS_KEPT):
        driver.apply(commands.LogOut("admin", b"%d" % number))
    copy = Catalog()
    copy.load(through_msgpack(driver.catalog.dump()))
    for logouts in driver.catalog.logouts, copy.logouts:
        assert len(dict(logouts.pack())["admin"]) == LOGOUTS_KEPT
        for number in range(3 * LOGOUTS_KEPT):
            assert logouts.has_ended("admin", b"%d" % number, began + number)
        assert not logouts.has_ended("admin", b"recent", driver.index - 1)
        assert not logouts.has_ended("ann", b"old", began)
