"""These functions make one run's secrets.

Each returns the environment that tells processes where they are.
"""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from pubsub_udp.runtime.key_files import new_key, write_key


def make_key_file(host: str, folder: Path) -> dict[str, str]:
    path = folder / "bench.key"
    write_key(path, new_key("bench", publish=("#",), subscribe=("#",)))
    return {"BENCH_KEY_FILE": str(path)}


def make_certificate(host: str, folder: Path) -> dict[str, str]:
    """Make one self-signed P-256 certificate and its key. A real chain would make TLS's handshake larger."""
    key, now, path = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), folder / "bench.pem"
    name = x509.Name.from_rfc4514_string("CN=bench")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(host))]), critical=False)
        .sign(key, SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    path.write_bytes(certificate.public_bytes(Encoding.PEM) + private)
    return {"BENCH_CERTIFICATE": str(path)}
