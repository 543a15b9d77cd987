"""Decides which servers' certificates are trusted."""

import ssl
from pathlib import Path

from mirrord.errors import BadInput
from mirrord.files import read_small_file
from mirrord.model.codes import Code
from mirrord.text import readable

_MAX_CA_FILE = 16 * 2**20


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Verifies certificates and host names, against the system's authorities and `ca_file`."""
    tls = ssl.create_default_context()
    # From Python 3.13 on, the default refuses a CA that has no keyUsage extension.
    # `openssl req -x509` makes such a CA, and git accepts it.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if ca_file:
        try:
            # OpenSSL would wait for ever on a pipe. It still gets the path, not the content,
            # because only then does it read blocks of the kind TRUSTED CERTIFICATE.
            read_small_file(ca_file, _MAX_CA_FILE)
            tls.load_verify_locations(ca_file)
        except OSError as error:
            cause = f"cannot load ca_file {readable(str(ca_file))}: {error.strerror}"
            raise BadInput(Code.BAD_SETTING, cause, "It must contain PEM certificates.") from None
    return tls
