"""Password hashes. A stored hash names its scheme, so that the cost can rise later.

scrypt$N$r$p$SALT$KEY         ours, with salt and key in base64
sha256$HASH, sha512$, md5$    RabbitMQ's: base64 of a 4-byte salt, then H(salt + password)
"""

import hashlib
import hmac
import re
from base64 import b64decode, b64encode

from broker.protocol.errors import PreconditionFailed

# Those that the manual and the shipped files give, or once gave, to an administrator.
PUBLISHED_PASSWORDS = ("guest", "change-me", "a-password")
SALT_BYTES = 16
SCRYPT_COST = (2**14, 8, 1)  # N, r and p: 16 MiB of memory for each hash.
_RABBITMQ_PREFIX = "rabbit_password_hashing_"
# The lengths bound what an imported hash can cost to check.
_OWN_FORM = r"scrypt\$[0-9]{1,6}\$[0-9]{1,2}\$[0-9](\$[A-Za-z0-9+/=]{1,88}){2}"


def hash_password(password: str, salt: bytes) -> str:
    """Slow on purpose, as is verifying: keep both off the event loop."""
    key = _scrypt(password, salt, *SCRYPT_COST)
    cost = "$".join(map(str, SCRYPT_COST))
    return f"scrypt${cost}${b64encode(salt).decode()}${b64encode(key).decode()}"


def verify_password(password: str, stored: str) -> bool:
    """No password matches a hash that is empty or cannot be read."""
    try:
        match stored.split("$"):
            case ["scrypt", n, r, p, salt, key]:
                actual = _scrypt(password, b64decode(salt), int(n), int(r), int(p))
                return hmac.compare_digest(actual, b64decode(key))
            case [("sha256" | "sha512" | "md5") as algorithm, encoded]:
                salted = b64decode(encoded)
                actual = hashlib.new(algorithm, salted[:4] + password_bytes(password)).digest()
                return hmac.compare_digest(actual, salted[4:])
    except ValueError:
        return False
    return False


def from_rabbitmq(encoded: str, algorithm: str) -> str:
    """The stored form of a hash of RabbitMQ's. An empty one stands for no password."""
    if not encoded:
        return ""
    try:
        size = len(b64decode(encoded, validate=True)) - 4
    except ValueError:
        raise PreconditionFailed("'password_hash' is not base64") from None
    name = {16: "md5", 32: "sha256", 64: "sha512"}.get(size)
    if name is None or algorithm.lower().removeprefix(_RABBITMQ_PREFIX) not in ("", name):
        raise PreconditionFailed(
            "'password_hash' is not a salted SHA-256, SHA-512 or MD5 that fits 'hashing_algorithm'"
        )
    return f"{name}${encoded}"


def for_rabbitmq(stored: str) -> tuple[str, str]:
    """(hash, algorithm). The hash is empty for one of ours, which RabbitMQ could not check."""
    name, _, encoded = stored.partition("$")
    if name in ("", "scrypt"):
        name, encoded = "sha256", ""
    return encoded, _RABBITMQ_PREFIX + name


def checked_own(stored: str) -> str:
    if stored and not re.fullmatch(_OWN_FORM, stored):
        raise PreconditionFailed("'broker_password_hash' is not a hash that this version can read")
    return stored


def password_bytes(password: str) -> bytes:
    """Never raises, since an encoding error would quote part of the password."""
    return password.encode(errors="surrogatepass")


def _scrypt(password: str, salt: bytes, n: int, r: int, p: int) -> bytes:
    return hashlib.scrypt(password_bytes(password), salt=salt, n=n, r=r, p=p, dklen=32)
