"""The webhook's serving certificate: generated into a Secret that all replicas share, or read from files."""

import asyncio
import base64
import logging
import ssl
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kthena.client.client import ApiError, Client
from kthena.install.manifests import WEBHOOK_NAME, cluster_wide
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object

log = logging.getLogger(__name__)

SECRET = Kind("v1", "Secret", "secrets")
WEBHOOK_CONFIGURATION = Kind(
    "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "validatingwebhookconfigurations", False
)
LIFETIME = timedelta(days=365)
CHECK_SECONDS = 60.0
_RETRY_SECONDS = 2.0


def generate(host: str, now: datetime) -> tuple[bytes, bytes]:
    """A certificate and its key. It signs itself, so there is no authority's key to guard."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, host.partition(".")[0])])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        # Old and new have one name, so these tell them apart in a bundle.
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return certificate.public_bytes(pem), key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _now() -> datetime:
    return datetime.now(UTC)


def _context(certificate: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    with tempfile.NamedTemporaryFile() as both:
        both.write(certificate + b"\n" + key)
        both.flush()
        context.load_cert_chain(both.name)
    return context


def _is_usable(data: dict[str, bytes], host: str, now: datetime) -> bool:
    """It fits its key and the Service, and has a third of its life left."""
    try:
        _context(data["tls.crt"], data["tls.key"])
        certificate = x509.load_pem_x509_certificate(data["tls.crt"])
        hosts = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (KeyError, ValueError, OSError, x509.ExtensionNotFound):
        return False
    life = certificate.not_valid_after_utc - certificate.not_valid_before_utc
    return x509.DNSName(host) in hosts and "ca.crt" in data and certificate.not_valid_after_utc - now > life / 3


@dataclass
class Certificates:
    """Every replica runs this. The Secret's resourceVersion settles which of them renews."""

    client: Client
    namespace: str
    service: str
    secret: str
    files: tuple[Path, Path] | None
    """A certificate and key that someone else provides, renews and makes the API server trust."""
    loaded: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self._pair: tuple[bytes, bytes] | None = None
        self._offered: tuple[bytes, bytes] | None = None
        self._current: ssl.SSLContext | None = None

    def listener_context(self) -> ssl.SSLContext:
        """It hands each new connection to the certificate of the moment."""
        assert self._current is not None
        return self._current

    async def run(self) -> None:
        while True:
            try:
                await self.refresh()
            except (ApiError, OSError) as error:
                log.warning("cannot refresh the webhook's certificate: %s", error)
                await asyncio.sleep(CHECK_SECONDS / 6 if self.loaded.is_set() else _RETRY_SECONDS)
            else:
                await asyncio.sleep(CHECK_SECONDS)

    async def refresh(self) -> None:
        if self.files is not None:
            self._serve((self.files[0].read_bytes(), self.files[1].read_bytes()))
            return
        data = await self._stored()
        pair = data["tls.crt"], data["tls.key"]
        if self._pair is None:
            self._serve(pair)
        await self._publish(data["ca.crt"])
        # One round later than the bundle that vouches for it, which every API server has to see first.
        if pair == self._offered or (self._pair and self._pair[0] not in data["ca.crt"]):
            self._serve(pair)
        self._offered = pair

    def _serve(self, pair: tuple[bytes, bytes]) -> None:
        if pair != self._pair:
            context = _context(*pair)
            context.sni_callback = lambda connection, *_: setattr(connection, "context", self._current)
            self._pair, self._current = pair, context
            self.loaded.set()

    async def _stored(self) -> dict[str, bytes]:
        host, now = f"{self.service}.{self.namespace}.svc", _now()
        secret = await self.client.get(SECRET, self.namespace, self.secret)
        data = {key: base64.b64decode(value) for key, value in (secret or {}).get("data", {}).items()}
        if _is_usable(data, host, now):
            return data
        certificate, key = generate(host, now)
        # Other replicas serve the old one until their next round.
        data = {"tls.crt": certificate, "tls.key": key, "ca.crt": certificate + data.get("tls.crt", b"")}
        body: Object = secret or {"metadata": {"name": self.secret}, "type": "kubernetes.io/tls"}
        body["data"] = {key: base64.b64encode(value).decode() for key, value in data.items()}
        await (self.client.update if secret else self.client.create)(SECRET, self.namespace, body)
        log.info("generated a certificate for %s", host)
        return data

    async def _publish(self, authorities: bytes) -> None:
        bundle = base64.b64encode(authorities).decode()
        name = cluster_wide(WEBHOOK_NAME, self.namespace)
        configuration = await self.client.get(WEBHOOK_CONFIGURATION, None, name)
        if configuration is None:
            raise ApiError(404, f"there is no {WEBHOOK_CONFIGURATION.kind} {name}; `kthena manifests` prints it")
        stale = [hook for hook in configuration.get("webhooks", ()) if hook["clientConfig"].get("caBundle") != bundle]
        for hook in stale:
            hook["clientConfig"]["caBundle"] = bundle
        if stale:
            await self.client.update(WEBHOOK_CONFIGURATION, None, configuration)
