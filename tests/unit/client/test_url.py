import pytest

from broker.client.url import parse_url


def test_a_url_lists_addresses_and_escapes_the_rest():
    parsed = parse_url("broker://us%65r:p%40ss%3A@a:1,[::1]:2,b.example/shop%2Feu")
    assert [str(address) for address in parsed.addresses] == ["a:1", "[::1]:2", "b.example:7670"]
    assert (parsed.user, parsed.password, parsed.vhost) == ("user", "p@ss:", "shop/eu")
    assert "p@ss" not in repr(parsed)


@pytest.mark.parametrize(
    "url", ["broker://a", "broker://a/", "broker://a/%2F", " broker://a//\r\n"]
)
def test_the_login_and_vhost_have_defaults(url):
    parsed = parse_url(url)
    assert (parsed.user, parsed.password, parsed.vhost, parsed.tls) == ("guest", "guest", "/", None)


def test_a_password_need_not_be_escaped():
    assert parse_url("broker://u:a/b@c?d,e@host/").password == "a/b@c?d,e"


@pytest.mark.parametrize(
    "url",
    [
        "amqp://u:sesame@a/",
        "u:sesame@a",
        "broker://u:sesame",
        "broker://u:sesame@",
        "broker://u:sesame@a,",
        "broker://u:sesame@a:0",
        "broker://u:sesame@a:65536",
        "broker://u:sesame@a..b",
        "broker://u:sesame@a/?heartbeat=1",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="URL") as caught:
        parse_url(url)
    assert "sesame" not in str(caught.value)


def test_a_ca_file_must_be_readable_and_needs_tls(tmp_path):
    with pytest.raises(ValueError, match="brokers://"):
        parse_url("broker://a", tmp_path / "ca.pem")
    with pytest.raises(ValueError, match=r"cannot read .*ca\.pem"):
        parse_url("brokers://a", tmp_path / "ca.pem")
