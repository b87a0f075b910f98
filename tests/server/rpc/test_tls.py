"""TLS and mutual TLS, and what each usual mistake is told."""

import codecs
import datetime
import shutil
import signal
import socket
import ssl
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization

from replay_client import TLS, InvalidInputError, Learner, UnauthorizedError, UnavailableError
from replay_server import Server, Table
from tests.support import PeerCluster, eventually, free_port, raises_naming
from tests.support.calls import assert_works, reaches
from tests.support.keys import TOKEN

TABLES = [Table("replay")]
LONG_AGO = datetime.datetime(2020, 1, 1)


@pytest.fixture(scope="module")
def encrypted(authority):
    """With no `ca`, which only its clients are given."""
    with Server(TABLES, shards=2, tls=TLS(**authority.issue("127.0.0.1")), token=TOKEN) as server:
        yield server


@pytest.fixture(scope="module")
def mutual(authority):
    """Its certificate does not name the address at which the shards dial each other."""
    tls = TLS(ca=authority.ca, mutual=True, **authority.issue("localhost"))
    with Server(TABLES, shards=2, tls=tls) as server:
        yield server


def by_name(server):
    return server.address.replace("127.0.0.1", "localhost")


def connect(address, tls, **options):
    with Learner(address, tls=tls, **options) as learner:
        return learner.tables()


def assert_hung_up_on(address, tls, *facts):
    """A short wait can end before a busy shard has hung up, so try until it has."""

    def complaint():
        with pytest.raises(UnavailableError) as caught:
            connect(address, tls, connect_timeout=0)
        return all(fact in str(caught.value) for fact in (address, *facts))

    eventually(complaint)


def test_tls_carries_clients_and_shards(encrypted, authority):
    assert_works(encrypted.address, tls=authority.trust, token=TOKEN)
    eventually(lambda: reaches(encrypted.address, 1, tls=authority.trust, token=TOKEN))


def test_tls_does_not_stand_in_for_the_token(encrypted, authority):
    with raises_naming(UnauthorizedError, "token"):
        connect(encrypted.address, authority.trust)


def test_mutual_tls_carries_clients_and_shards(mutual, authority):
    tls = TLS(ca=authority.ca, **authority.issue("actor"))
    assert_works(by_name(mutual), tls=tls)
    eventually(lambda: reaches(by_name(mutual), 1, tls=tls))


def test_clients_take_tls_from_variables(mutual, authority, monkeypatch):
    for role, file in {"ca": authority.ca, **authority.issue("actor")}.items():
        monkeypatch.setenv(f"REPLAY_TLS_{role.upper()}", str(file))
    assert connect(by_name(mutual), None) == ["replay"]


def test_files_saved_on_windows_work(mutual, authority, tmp_path):
    files = {"ca": authority.ca, **authority.issue("actor")}
    for role, file in files.items():
        (tmp_path / role).write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert connect(by_name(mutual), TLS(**{role: tmp_path / role for role in files})) == ["replay"]


def test_a_plain_client_is_told_of_tls(encrypted):
    assert_hung_up_on(encrypted.address, None, "REPLAY_TLS_CA")


def test_a_tls_client_is_told_of_a_plain_server(locked, authority):
    with raises_naming(UnauthorizedError, locked.address, "doesn't speak TLS"):
        connect(locked.address, authority.trust)


def test_an_unknown_authority_is_refused(encrypted, stranger):
    for tls in (stranger.trust, TLS()):
        with raises_naming(UnauthorizedError, encrypted.address, "authority", "REPLAY_TLS_CA"):
            connect(encrypted.address, tls)


def test_a_certificate_for_another_name_is_refused(mutual, authority):
    with raises_naming(UnauthorizedError, "not for '127.0.0.1'"):
        connect(mutual.address, TLS(ca=authority.ca, **authority.issue("actor")))


def test_an_expired_certificate_is_refused(authority):
    with (
        Server(TABLES, tls=TLS(**authority.issue("127.0.0.1", not_after=LONG_AGO))) as server,
        raises_naming(UnauthorizedError, "expired"),
    ):
        connect(server.address, authority.trust)


def test_mutual_tls_refuses_a_client_with_no_good_certificate(authority, stranger):
    tls = TLS(ca=authority.ca, mutual=True, **authority.issue("127.0.0.1"))
    with Server(TABLES, tls=tls) as server:
        assert_hung_up_on(server.address, authority.trust, "mutual TLS", "a cert and a key")
        for files in (stranger.issue("actor"), authority.issue("actor", not_after=LONG_AGO)):
            tls = TLS(ca=authority.ca, **files)
            assert_hung_up_on(server.address, tls, "mutual TLS", str(files["cert"]))


def test_an_absent_server_is_not_blamed_on_tls(authority):
    with raises_naming(UnavailableError, "is the server running"):
        connect(f"127.0.0.1:{free_port()}", authority.trust, connect_timeout=0)


@pytest.fixture(scope="module")
def files(authority, tmp_path_factory):
    folder, good = tmp_path_factory.mktemp("files"), authority.issue("127.0.0.1")
    cert = good["cert"].read_text()
    key = serialization.load_pem_private_key(good["key"].read_bytes(), None)
    contents = {
        "empty": b"",
        "der": ssl.PEM_cert_to_DER_cert(cert),
        "cut": (cert[:200] + cert[-100:]).encode(),
        "encrypted": key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"passphrase"),
        ),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    others = {"ca": authority.ca, "folder": folder, "other key": authority.issue("other")["key"]}
    return {name: folder / name for name in [*contents, "absent"]} | good | others


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        ({"cert": "key", "key": "cert"}, "swapped"),
        ({"key": "cert"}, "no private key"),
        ({"ca": "key"}, "no certificate"),
        ({"key": "other key"}, "mismatched"),
        ({"key": "encrypted"}, "passphrase"),
        ({"key": "absent"}, "No such file"),
        ({"ca": "folder"}, "directory"),
        ({"ca": "empty"}, "PEM"),
        ({"cert": "der"}, "PEM"),
        ({"cert": "cut"}, "damaged"),
        ({"ca": "cut"}, "damaged"),
    ],
)
def test_a_bad_file_is_named_by_servers_and_clients(files, locked, mistake, fault):
    tls = TLS(**{role: files[mistake.get(role, role)] for role in ("ca", "cert", "key")})
    role, culprit = next(iter(mistake.items()))
    for attempt in (lambda: Server(TABLES, tls=tls), lambda: connect(locked.address, tls)):
        with raises_naming(InvalidInputError, f"{role} {files[culprit]}", fault):
            attempt()


def self_signed(folder, algorithm):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = f"openssl req -x509 -nodes -subj /CN=replay -keyout key -out cert -newkey {algorithm}"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return TLS(cert=folder / "cert", key=folder / "key")


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        ("ed25519", "Ed25519"),
        ("ed448", "Ed448"),
        ("rsa-pss", "RSA-PSS"),
        ("ec -pkeyopt ec_paramgen_curve:P-521", "P-521"),
        ("ec -pkeyopt ec_paramgen_curve:secp256k1", "unusual"),
    ],
)
def test_a_key_that_grpc_cannot_use_is_named_with_those_it_can(locked, tmp_path, algorithm, name):
    tls = self_signed(tmp_path, algorithm)
    for attempt in (lambda: Server(TABLES, tls=tls), lambda: connect(locked.address, tls)):
        with raises_naming(InvalidInputError, name, "RSA, P-256, P-384"):
            attempt()


@pytest.mark.parametrize("form", ["PKCS8", "TraditionalOpenSSL"])
@pytest.mark.parametrize(
    "algorithm",
    ["rsa:2048", "ec -pkeyopt ec_paramgen_curve:P-256", "ec -pkeyopt ec_paramgen_curve:P-384"],
)
def test_the_usable_keys_work_in_either_form(mutual, authority, tmp_path, algorithm, form):
    own = self_signed(tmp_path, algorithm)
    key = serialization.load_pem_private_key(own.key.read_bytes(), None)
    form = getattr(serialization.PrivateFormat, form)
    own.key.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())
    )
    tls = TLS(ca=authority.ca, cert=authority.certify(key.public_key()), key=own.key)
    assert connect(by_name(mutual), tls) == ["replay"]


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_shards_gossip_with_a_certificate_for_an_ipv6_address_alone(authority):
    with Server(TABLES, shards=2, host="::1", tls=TLS(**authority.issue("::1"))) as server:
        eventually(lambda: reaches(server.address, 1, tls=authority.trust))


@pytest.mark.parametrize("read", ["read_text", "read_bytes"])
def test_a_key_given_in_place_of_its_path_is_not_quoted(files, read):
    with raises_naming(InvalidInputError, "key", "path") as caught:
        TLS(cert=files["cert"], key=getattr(files["key"], read)())
    assert files["key"].read_text().splitlines()[1] not in str(caught.value)


def test_settings_that_are_half_given_are_refused(files):
    with raises_naming(InvalidInputError, "cert and key"):
        TLS(cert=files["cert"])
    with raises_naming(InvalidInputError, "needs ca"):
        TLS(cert=files["cert"], key=files["key"], mutual=True)
    with raises_naming(InvalidInputError, "cert and key"):
        Server(TABLES, tls=TLS(ca=files["ca"]))


@pytest.mark.slow
def test_a_shard_with_a_strangers_certificate_is_shut_out_until_it_is_mended(
    authority, stranger, tmp_path
):
    def give(index, issuer):
        for role, file in issuer.issue("127.0.0.1").items():
            (tmp_path / f"{role}{index}").write_bytes(file.read_bytes())

    give(0, authority)
    give(1, stranger)
    flags = ["--mutual-tls", "--tls-ca", authority.ca]
    flags += ["--tls-cert", tmp_path / "cert{index}", "--tls-key", tmp_path / "key{index}"]
    tls = TLS(ca=authority.ca, **authority.issue("actor"))
    with PeerCluster({"replay": {}}, tmp_path, shards=2, flags=flags) as cluster:
        eventually(lambda: "authority is not trusted" in cluster.log(0))
        eventually(lambda: "cert1 must be current and signed by its ca" in cluster.log(1))
        assert not reaches(cluster.address, 1, tls=tls)

        give(1, authority)
        cluster.restart(1, signal.SIGTERM)
        eventually(lambda: "answers again" in cluster.log(0))
        assert_works(cluster.address, tls=tls)
