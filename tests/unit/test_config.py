import re
from dataclasses import fields
from pathlib import Path

import pytest

from broker.config import Config, ConfigError, load_config, split_address, unknown_variables

SECRET = "hush" * 4
TOML = f'name = "büro"\nport = 7000\npeers = ["a:1", "[::1]:2"]\ncluster_secret = "{SECRET}"\n'


@pytest.fixture
def load(tmp_path):
    def load(content="", flags=None, **variables):
        path = tmp_path / "broker.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(flags or {}, variables, str(path))

    return load


def test_flags_win_then_variables_then_the_file(load):
    assert load().port == 7670
    assert load(TOML).port == 7000
    assert load(TOML, {"port": None}, BROKER_PORT="7001").port == 7001
    assert load(TOML, {"port": "7002"}, BROKER_PORT="7001").port == 7002
    assert load(TOML, BROKER_PORT="").port == 7000


def test_variables_take_the_type_of_their_setting(load):
    digits = "1234567890123456"
    config = load(
        BROKER_PEERS="a:1, b:2", BROKER_CLUSTER_SECRET=digits, BROKER_PEER_SILENCE_S="0.5"
    )
    assert config == Config(peers=("a:1", "b:2"), cluster_secret=digits, peer_silence_s=0.5)


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load(TOML.replace("\n", "\r\n").encode("utf-8-sig")) == load(TOML)
    assert load(TOML).name == "büro"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prot = 1", "unknown key 'prot'; did you mean port"),
        ("[broker]\nport = 1", "unknown key 'broker'"),
        ("port = 70000", "port in .*from 1 to 65535, not 70000"),
        ("port = true", "port in .*whole number"),
        ("port = ", "not valid TOML.*(line 1|end of document)"),
        ("peer_silence_s = nan", "peer_silence_s in .*seconds"),
        ('node_type = "disk"', "node_type in .*disc, ram"),
        ('peers = ["a"]', "peers in .*'a' is not HOST:PORT"),
        ('peers = ["a:1", "a:1"]', "twice"),
        ('data_dir = "data\\new"', "data_dir in .*single quotes"),
        ('name = "a\\u001b[2J"', "name in .*printable"),
        ('join = "a:1"', "need BROKER_CLUSTER_SECRET"),
        ('cluster_secret = "fifteen-letters"', "cluster_secret in .*at least 16 .*openssl rand"),
        ('cluster_secret = "the-same-long-random-text-on-every-node"', "published example"),
        ('default_user = "admin"', "needs default_password"),
        ('tls_key = "key.pem"', "need tls_cert"),
        ("tls_optional = true", "need tls_cert"),
        ('tls_optional = "maybe"', "tls_optional in .*true or false"),
        ('cluster_secret_previous = "short"', "cluster_secret_previous in .*at least 16"),
        ('cluster_secret_previous = "sixteen-letters!"', "needs cluster_secret"),
        ("amqp_port = 7670", "both 7670"),
        (TOML.encode("utf-16"), "save it as UTF-8"),
        (TOML.encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(load, content, cause):
    with pytest.raises(ConfigError, match=cause):
        load(content)


def test_an_error_names_the_flag_or_the_variable(load):
    with pytest.raises(ConfigError, match=r"^--amqp-port: "):
        load(flags={"amqp_port": "x"})
    with pytest.raises(ConfigError, match=r"^BROKER_CONNECTIONS_MAX: "):
        load(BROKER_CONNECTIONS_MAX="-1")


def test_secrets_are_never_shown(load):
    with pytest.raises(ConfigError, match="cluster_secret") as refused:
        load("cluster_secret = 987654321")
    assert "987654321" not in str(refused.value)
    assert "hush" not in repr(load(TOML, BROKER_DEFAULT_PASSWORD="hush"))


def test_unknown_variables_are_picked_out():
    variables = dict.fromkeys(("BROKER_URL", "BROKER_PORT", "BROKER_PROT", "HOME"), "1")
    assert unknown_variables(variables) == ["BROKER_PROT"]


def test_addresses():
    assert split_address("[::1]:7670") == ("::1", 7670)
    assert Config(host="::1").address == "[::1]:7670"
    assert Config(host="0.0.0.0", advertise="a:1").address == "a:1"
    assert not Config(host="0.0.0.0").address.startswith("0.0.0.0")
    for bad in ("a", ":1", "a:0", "a:x", "::1:7670", "a b:1"):
        with pytest.raises(ValueError, match="not HOST:PORT"):
            split_address(bad)


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    missing = {each.name for each in fields(Config)} - set(re.findall(r"`(\w+)`", manual))
    assert not missing
