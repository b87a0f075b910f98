"""The tests' secrets."""

import itertools

import trustme
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from replay_client import TLS

TOKEN = "right-8f14e45fceea167a"
ADMIN_TOKEN = "the-admins-own-5d1c"
OTHER_TOKEN = "other-c9f0f895fb98ab91"


class Authority:
    def __init__(self, folder):
        self._issuer, self._folder, self._serials = trustme.CA(), folder, itertools.count()
        self.ca = folder / "ca.pem"
        self._issuer.cert_pem.write_to_path(self.ca)
        self.trust = TLS(ca=self.ca)

    def issue(self, *names, **options):
        """`cert` and `key`, as `TLS` takes them."""
        issued, serial = self._issuer.issue_cert(*names, **options), next(self._serials)
        files = {role: self._folder / f"{serial}-{role}.pem" for role in ("cert", "key")}
        issued.cert_chain_pems[0].write_to_path(files["cert"])
        issued.private_key_pem.write_to_path(files["key"])
        return files

    def certify(self, public_key):
        """A certificate's file, for a key of a type that trustme doesn't make."""
        file = self.issue("actor")["cert"]
        model = x509.load_pem_x509_certificate(file.read_bytes())
        certificate = x509.CertificateBuilder(
            model.issuer,
            model.subject,
            public_key,
            model.serial_number,
            model.not_valid_before_utc,
            model.not_valid_after_utc,
        ).sign(load_pem_private_key(self._issuer.private_key_pem.bytes(), None), SHA256())
        file.write_bytes(certificate.public_bytes(Encoding.PEM))
        return file
