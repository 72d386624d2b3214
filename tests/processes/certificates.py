"""Certificates made by the manual's own recipe."""

import re
import ssl
import subprocess
from pathlib import Path

from broker.local_cluster import environment
from tests.processes.harness import TIMEOUT_S

MANUAL = Path(__file__).parents[2] / "docs/access-control.md"
(RECIPE,) = re.findall(r"### Making certificates.*?```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)


def make_certificates(directory, recipe=RECIPE, **variables):
    """Returns a node's settings. In the same directory again, it renews the certificate."""
    directory.mkdir(exist_ok=True)
    subprocess.run(["sh", "-ec", recipe], cwd=directory, env=environment() | variables, check=True)
    return settings_in(directory / "tls/node")


def settings_in(directory):
    names = {"tls_cert": "tls.crt", "tls_key": "tls.key", "tls_ca": "ca.crt"}
    return {setting: directory / name for setting, name in names.items()}


def trusting(settings):
    """As strict as Python 3.13, whichever this is."""
    context = ssl.create_default_context(cafile=settings["tls_ca"])
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def presented(port):
    return ssl.get_server_certificate(("127.0.0.1", port), timeout=TIMEOUT_S)


def with_tls(url):
    return url.replace("://", "s://", 1)
