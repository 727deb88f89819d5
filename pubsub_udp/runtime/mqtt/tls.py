"""This module loads the broker's certificate, and gives each connection TLS as a layer."""

import ssl
from contextlib import suppress
from typing import Final, NoReturn

from pubsub_udp.errors import ConfigError
from pubsub_udp.runtime.mqtt.interfaces import LayerError

# A memory buffer never shrinks, so the data goes through it one TLS record at a time.
RECORD_SIZE: Final = 16 << 10
MAX_UNREAD_ANSWERS: Final = 256 << 10


class Certificate:
    def __init__(self, cert_file: str, key_file: str) -> None:
        self._cert_file = cert_file
        self._key_file = key_file
        self.context = self._load()

    def reload(self) -> None:
        """Read the files again for the connections to come. A faulty file changes nothing."""
        self.context = self._load()

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        # OpenSSL's errors do not say which of the two files is at fault.
        _check_pem(self._cert_file, "--tls-cert", "CERTIFICATE")
        _check_pem(self._key_file, "--tls-key", "PRIVATE KEY")
        try:
            context.load_cert_chain(self._cert_file, self._key_file, self._refuse_passphrase)
        except OSError as error:
            if getattr(error, "reason", None) in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise ConfigError(
                    f"the key in {self._key_file} does not belong to the certificate in {self._cert_file},"
                    " which must come first in its file"
                ) from None
            raise ConfigError(
                f"cannot use {self._cert_file} and {self._key_file} for TLS: {_explain(error)}"
            ) from None
        return context

    def _refuse_passphrase(self) -> NoReturn:
        raise ConfigError(
            f"the key in {self._key_file} is encrypted, and a broker cannot ask for a passphrase;"
            f" write a plain copy with `openssl pkey -in {self._key_file} -out FILE`"
        )


class TlsLayer:
    __slots__ = ("_has_failed", "_incoming", "_is_open", "_outgoing", "_tls", "has_ended")

    def __init__(self, context: ssl.SSLContext) -> None:
        self.has_ended = self._is_open = self._has_failed = False
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decode(self, data: bytes) -> bytes:
        parts: list[bytes] = []
        for start in range(0, len(data), RECORD_SIZE):
            self._incoming.write(data[start : start + RECORD_SIZE])
            try:
                if not self._is_open:
                    self._tls.do_handshake()
                    self._is_open = True
                while part := self._tls.read(RECORD_SIZE):
                    parts.append(part)
                self.has_ended = True
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self.has_ended = True
            except ssl.SSLError as error:
                self._has_failed = True
                raise LayerError(f"TLS failed: {_explain(error)}") from None
        if self._outgoing.pending > MAX_UNREAD_ANSWERS:
            raise LayerError("TLS failed: the client does not read the answers to its requests")
        return b"".join(parts)

    def encode(self, data: bytes, is_last: bool) -> bytes:
        parts = []
        if self._is_open and not self._has_failed:
            # `unwrap` raises because the peer's goodbye is still to come, and nobody needs that.
            with suppress(ssl.SSLError):
                for start in range(0, len(data), RECORD_SIZE):
                    self._tls.write(data[start : start + RECORD_SIZE])
                    parts.append(self._outgoing.read())
                if is_last:
                    self._tls.unwrap()
        return b"".join([*parts, self._outgoing.read()])


def _check_pem(path: str, flag: str, label: str) -> None:
    try:
        with open(path, "rb") as file:
            content = file.read(1 << 20)
    except OSError as error:
        raise ConfigError(f"{flag}: cannot read {path}: {error.strerror}") from None
    if f"{label}-----".encode() not in content:
        raise ConfigError(f"{flag}: {path} holds no {label.lower()} in PEM form")


def _explain(error: OSError) -> str:
    reason = getattr(error, "reason", None)
    if reason:
        return str(reason).lower().replace("_", " ")
    return "the data is damaged" if isinstance(error, ssl.SSLError) else str(error.strerror)
