"""Using the page as a person would."""

from playwright.sync_api import expect

from tests.processes.harness import wait_until

MARKUP = "<img src=x onerror=alert(1)><i>\"'&amp;/%#?"


def log_in(page, node, user="guest", password="guest", at=""):
    page.goto(f"{node.http_url}/#/{at}")
    page.get_by_label("User").fill(user)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")
    expect(button(page, "Log out")).to_be_visible()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def go(page, link):
    page.get_by_role("link", name=link, exact=True).click()


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def tile(page, label):
    return page.locator(".tiles > div", has=page.get_by_text(label, exact=True)).locator("dd")


def row_of(page, text):
    return page.get_by_role("row").filter(has_text=text)


def fill(page, opener, fields=None, *, within=None):
    """Open a form, and fill its fields by their labels."""
    button(within or page, opener).click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_be_visible()
    for label, value in (fields or {}).items():
        field = dialog.get_by_label(label, exact=True).first
        if value is True:
            field.check()
        elif field.evaluate("it => it.localName") == "select":
            field.select_option(value)
        else:
            field.fill(value)
    return dialog


def send(page, *, review=None, refusal=None):
    """Send the open form. One that has a `review` shows those words first."""
    dialog = page.get_by_role("dialog")
    if review:
        dialog.get_by_role("button").last.click()
        expect(dialog.locator(".review")).to_contain_text(review)
    dialog.get_by_role("button").last.click()
    if refusal:
        expect(dialog.get_by_role("alert")).to_contain_text(refusal)
        page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)


def fill_in(page, opener, fields=None, *, within=None, **outcome):
    fill(page, opener, fields, within=within)
    send(page, **outcome)


def assert_shown_as_text(within, times=1):
    wait_until(lambda: within.inner_text().count(MARKUP) >= times, f"the markup, {times} times")
    expect(within.locator("img, i")).to_have_count(0)
