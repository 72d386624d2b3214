import hashlib
from base64 import b64encode

import pytest

from broker.catalog import passwords
from broker.catalog.definitions import User
from broker.catalog.passwords import hash_password, verify_password


def test_a_hash_is_salted_and_matches_only_its_password():
    stored = hash_password("pässword", b"salt one")
    assert stored.startswith("scrypt$16384$8$1$")
    assert stored != hash_password("pässword", b"salt two")
    assert verify_password("pässword", stored)
    assert not verify_password("p\udce4ssword", stored)
    assert stored not in repr(User(1, "ann", stored, ()))


def test_a_hash_outlives_a_change_of_cost(monkeypatch):
    monkeypatch.setattr(passwords, "SCRYPT_COST", (4, 1, 1))
    stored = hash_password("secret", b"salt")
    monkeypatch.undo()
    assert verify_password("secret", stored)


def test_the_example_in_rabbitmqs_manual_verifies():
    stored = "sha256$kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR"
    assert verify_password("test12", stored)
    assert not verify_password("test13", stored)


@pytest.mark.parametrize("algorithm", ["sha512", "md5"])
def test_rabbitmqs_other_algorithms_verify(algorithm):
    salted = b"salt" + hashlib.new(algorithm, b"saltsecret").digest()
    assert verify_password("secret", f"{algorithm}${b64encode(salted).decode()}")


@pytest.mark.parametrize("stored", ["", "sha256$", "sha256$é", "rot13$a", "scrypt$3$x$1$$"])
def test_nothing_matches_an_empty_or_unreadable_hash(stored):
    assert not verify_password("", stored)
