"""A broker's address, and the credentials with which a client connects to it."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from haizen.core.errors import BadInput, SetupError
from haizen.deploy.edge.group import Group, Tls, from_folder
from haizen.deploy.edge.topics import AWS_IOT, BrokerLimits

PASSWORD_VARIABLE = "HAIZEN_MQTT_PASSWORD"
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_AWS_HOST = re.compile(r"\.iot\.[a-z0-9-]+\.amazonaws\.com(\.cn)?$")


@dataclass(frozen=True)
class Broker:
    host: str
    port: int
    tls: Tls | None
    limits: BrokerLimits
    keep_alive: int
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def of(cls, group: Group, folder: Path) -> "Broker":
        try:
            url = urlsplit(group.broker)
            host, port = (url.hostname or "").encode("idna").decode(), url.port or _PORTS[url.scheme]
            if not host or url.scheme not in _PORTS or url.path.strip("/") or url.query or url.fragment:
                raise ValueError
        except (ValueError, KeyError):
            raise BadInput("broker must be mqtt://HOST[:PORT], or mqtts://HOST[:PORT] for TLS").at_key(
                "broker"
            ) from None
        if group.tls and url.scheme == "mqtt":
            raise BadInput("`tls` is given, so broker must start with mqtts://").at_key("broker")
        given = group.tls or Tls()
        if given.key and not given.cert:
            raise BadInput("tls.key needs tls.cert").at_key("tls", "key")
        ca, cert, key = (path and from_folder(folder, path) for path in (given.ca, given.cert, given.key))
        is_aws = bool(_AWS_HOST.search(host)) if group.aws_iot is None else group.aws_iot
        return cls(
            host,
            port,
            Tls(ca=ca, cert=cert, key=key) if url.scheme == "mqtts" else None,
            AWS_IOT if is_aws else BrokerLimits(),
            group.keep_alive,
            url.username and unquote(url.username),
            unquote(url.password) if url.password else os.environ.get(PASSWORD_VARIABLE),
        )

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"

    def context(self) -> ssl.SSLContext | None:
        """Builds a TLS context for each connection, so that a renewed certificate needs no restart."""
        if not (tls := self.tls):
            return None
        for key in Tls.__struct_fields__:
            if (path := getattr(tls, key)) and not (Path(path).is_file() and os.access(path, os.R_OK)):
                raise SetupError(f"tls.{key}: cannot read {path}")
        try:
            context = ssl.create_default_context(cafile=tls.ca)
        except ssl.SSLError:
            raise SetupError(f"tls.ca: {tls.ca} is not a certificate in PEM") from None
        # Python 3.13 turns this flag on, which rejects most self-made certificate authorities.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        try:
            if tls.cert:
                context.load_cert_chain(tls.cert, tls.key, password="")
        except ssl.SSLError as error:
            if error.reason == "KEY_VALUES_MISMATCH":
                raise SetupError(f"tls.key: {tls.key} is not the key of the certificate {tls.cert}") from None
            raise SetupError(
                f"tls: {tls.cert} must be a certificate in PEM, and {tls.key or 'tls.key'} its key, "
                "with no passphrase"
            ) from None
        if self.limits is AWS_IOT and self.port == 443:
            context.set_alpn_protocols(["x-amzn-mqtt-ca"])
        return context
