"""Password hashes. A stored hash names its scheme, so that the cost can rise later.

scrypt$N$r$p$SALT$KEY         ours, with salt and key in base64
sha256$HASH, sha512$, md5$    RabbitMQ's: base64 of a 4-byte salt, then H(salt + password)
"""

import hashlib
import hmac
from base64 import b64decode, b64encode

SALT_BYTES = 16
SCRYPT_COST = (2**14, 8, 1)  # N, r and p: 16 MiB of memory for each hash.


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


def password_bytes(password: str) -> bytes:
    """Never raises, since an encoding error would quote part of the password."""
    return password.encode(errors="surrogatepass")


def _scrypt(password: str, salt: bytes, n: int, r: int, p: int) -> bytes:
    return hashlib.scrypt(password_bytes(password), salt=salt, n=n, r=r, p=p, dklen=32)
