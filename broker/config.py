"""A node's settings. Flags win, then BROKER_* variables, then the TOML file, then the defaults."""

import difflib
import socket
import sys
import tomllib
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

from msgspec import Meta

from broker.protocol.checks import between, checked

_MIB = 1024 * 1024
DEFAULT_PORT = 7670
MESSAGE_BYTES_CEILING = 512 * _MIB
# Whoever has the secret owns the cluster, and one overheard handshake lets it be guessed offline.
SECRET_CHARACTERS_MIN = 16
_PUBLISHED_SECRET = "the-same-long-random-text-on-every-node"
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}

_Count = Annotated[int, between(1)]
_Seconds = Annotated[
    float, Meta(gt=0, le=sys.float_info.max, description="a number of seconds above 0")
]


class ConfigError(ValueError):
    """A setting cannot be used. The text names it and never shows a secret."""


@dataclass(frozen=True)
class Config:
    """Each field is also a TOML key and, in capitals after BROKER_, a variable."""

    name: str = ""  # Empty: the name in the data directory, or one that the node chooses.
    data_dir: str = "broker-data"
    host: str = "127.0.0.1"
    port: Annotated[int, between(1, 65535)] = DEFAULT_PORT
    amqp_port: Annotated[int, between(0, 65535)] = 5672  # 0 turns the listener off.
    http_port: Annotated[int, between(0, 65535)] = 15672
    advertise: str = ""
    peers: Annotated[tuple[str, ...], Meta(description="a list of HOST:PORT")] = ()
    join: str = ""
    node_type: Literal["disc", "ram"] = "disc"
    zone: str = ""  # Empty: the node fails together with no other.
    cluster_secret: str = field(default="", repr=False)
    cluster_secret_previous: str = field(default="", repr=False)
    default_user: str = "guest"
    default_password: str = field(default="guest", repr=False)
    message_bytes_max: Annotated[int, between(1, MESSAGE_BYTES_CEILING)] = 16 * _MIB
    connections_max: _Count = 10_000
    channels_max: Annotated[int, between(1, 65535)] = 2047
    handshake_timeout_s: _Seconds = 10.0
    publish_timeout_s: _Seconds = 15.0
    operation_timeout_s: _Seconds = 10.0
    peer_silence_s: _Seconds = 1.0
    queues_max: _Count = 250_000
    dormant_after_s: _Seconds = 60.0
    segment_bytes_max: Annotated[int, between(1, 1024 * _MIB)] = 8 * _MIB
    checkpoint_bytes: _Count = 32 * _MIB
    # 0 stands for 60% of the machine's or the container's memory.
    memory_bytes_max: Annotated[int, between(0)] = 0
    disk_free_bytes_min: Annotated[int, between(0)] = 50_000_000
    tls_cert: str = ""
    tls_key: str = ""
    tls_ca: str = ""
    tls_optional: Annotated[bool, Meta(description="true or false")] = False
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    @property
    def address(self) -> str:
        """The HOST:PORT that peers dial."""
        if self.advertise:
            return self.advertise
        on_every_interface = self.host in ("0.0.0.0", "::")
        return join_address(socket.gethostname() if on_every_interface else self.host, self.port)

    @property
    def cluster_secrets(self) -> tuple[str, ...]:
        """Those that are accepted. The first is the one that this node prefers."""
        return tuple(filter(None, (self.cluster_secret, self.cluster_secret_previous)))


def split_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT, with an IPv6 host in brackets. Raises ValueError."""
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    host_is_valid = host.split() == [host] and (bracketed or ":" not in host)
    if not (host_is_valid and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


_DEFAULTS: Mapping[str, Any] = {setting.name: setting.default for setting in fields(Config)}
_TYPES: Mapping[str, Any] = {setting.name: setting.type for setting in fields(Config)}


def variable_for(key: str) -> str:
    return f"BROKER_{key.upper()}"


def load_config(
    flags: Mapping[str, object], variables: Mapping[str, str], path: str | None = None
) -> Config:
    """Merge the three sources. A flag that is None, or an empty variable, counts as not given."""
    given = {key: (f"{key} in {path}", value) for key, value in _read_file(path).items()}
    for key in _DEFAULTS:
        if text := variables.get(variable_for(key)):
            given[key] = (variable_for(key), text)
        if flags.get(key) is not None:
            given[key] = ("--" + key.replace("_", "-"), flags[key])
    settings: dict[str, Any] = {}
    for key, (source, value) in given.items():
        try:
            settings[key] = _convert(key, value)
        except ValueError as error:
            raise ConfigError(f"{source}: {error}") from None
    config = Config(**settings)
    _check_together(config, password_given="default_password" in settings)
    return config


def unknown_variables(variables: Mapping[str, str]) -> list[str]:
    """BROKER_* names that mean nothing here. They are no error: other programs use the prefix."""
    known = {variable_for(key) for key in (*_DEFAULTS, "url", "ca_file", "config")}
    return sorted(name for name in variables if name.startswith("BROKER_") and name not in known)


def _read_file(path: str | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error
    for key in settings:
        if key not in _DEFAULTS:
            similar = difflib.get_close_matches(key.lower(), _DEFAULTS, n=1)
            hint = f"; did you mean {similar[0]}?" if similar else ""
            raise ConfigError(f"{path} has the unknown key {key!r}{hint}")
    return settings


def _convert(key: str, value: object) -> object:
    """The value in the setting's type, from TOML's types or from text. Raises ValueError."""
    wanted = _TYPES[key]
    try:
        setting = checked(_parsed(key, value), wanted, "", ValueError)
    except ValueError as error:
        # Only plain text can be a secret, so any other setting's value can be shown.
        hint = " in quotes" if wanted is str else f", not {value!r}"
        raise ValueError(f"{error}{hint}") from None
    if wanted is str:
        _check_text(key, setting)
    if key == "peers" and len(set(map(split_address, setting))) < len(setting):
        raise ValueError("lists an address twice")
    return setting


def _parsed(key: str, value: object) -> object:
    """What a flag's or a variable's text stands for. What cannot be parsed is left as it is."""
    with suppress(ValueError):
        match _DEFAULTS[key], value:
            case bool(), _:
                return _TRUTHS.get(str(value).strip().lower(), value)
            case int(), str(text) if text.strip().isdecimal():
                return int(text)
            case float(), _:
                return float(str(value))
            case tuple(), str(text):
                return [part.strip() for part in text.split(",") if part.strip()]
            case str(), str(text) if get_origin(_TYPES[key]) is Literal:
                return text.lower()
    return value


def _check_text(key: str, value: str) -> None:
    if key in ("advertise", "join") and value:
        split_address(value)
    if key in ("data_dir", "host", "default_user", "default_password") and not value:
        raise ValueError("must not be empty")
    if key in ("cluster_secret", "cluster_secret_previous") and value:
        _check_secret(value)
    has_control = any(unicodedata.category(each) in ("Cc", "Cs") for each in value)
    if key in ("name", "host", "zone") and (has_control or len(value.encode()) > 255):
        raise ValueError("must be at most 255 bytes of printable text")
    if key in ("data_dir", "tls_cert", "tls_key", "tls_ca") and has_control:
        raise ValueError(f"{value!r} has a control character; put a backslash in single quotes")


def _check_secret(secret: str) -> None:
    advice = "make one with `openssl rand -hex 32`, and give it to every node"
    if len(secret.strip()) < SECRET_CHARACTERS_MIN:
        raise ValueError(f"must be at least {SECRET_CHARACTERS_MIN} characters: {advice}")
    if secret == _PUBLISHED_SECRET:
        raise ValueError(f"is a published example: {advice}")


def _check_together(config: Config, *, password_given: bool) -> None:
    if (config.join or len(config.peers) > 1) and not config.cluster_secret:
        raise ConfigError("peers and join need BROKER_CLUSTER_SECRET, the same on every node")
    if config.join and config.peers:
        raise ConfigError("give peers to found a cluster or join to enter one, not both")
    if config.port == config.amqp_port:
        raise ConfigError(f"port and amqp_port are both {config.port}")
    if config.cluster_secret_previous and not config.cluster_secret:
        raise ConfigError("cluster_secret_previous needs cluster_secret")
    if (config.tls_key or config.tls_ca or config.tls_optional) and not config.tls_cert:
        raise ConfigError("tls_key, tls_ca and tls_optional need tls_cert")
    # Only `guest` is confined to loopback: anyone else must not inherit its well-known password.
    if config.default_user != "guest" and not password_given:
        raise ConfigError("default_user needs default_password (BROKER_DEFAULT_PASSWORD)")
