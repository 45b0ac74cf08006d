"""Keys, passwords and signed URLs, which must reach no error, log or capture."""

import re

HIDDEN = "[key]"
# This matches haizen's own keys and access IDs, and any token that follows "Authorization".
_KEY = r"hz_[0-9a-f]{64}|HZ[0-9A-F]{32}|((?i:authorization\W{1,8}b?\W{0,2}(?:bearer|basic)) )[\w.~+/=-]+"
_IN_TEXT, _IN_BYTES = re.compile(_KEY), re.compile(_KEY.encode())
SECRET_VARIABLE = re.compile(r"(.*_)?(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET|PRIVATE)_KEY)", re.IGNORECASE)

# A password may hold # or ?, where a parser would end the host.
USER_AND_PASSWORD = re.compile(r"^(\w+://)[^/:@]*:[^/]*@")
# A password may also hold / and @, provided that what follows the colon is not a port.
_WITH_A_SLASH = re.compile(r"^(\w+://)[^/:@\[]*:(?!\d+[/?#])[^@]*@([^?#]*@)?")
_TOKEN_AS_USER = re.compile(r"^(\w+://)[^/?#]*@")
_EXAMPLE = "://USER:PASSWORD@"  # haizen's own advice shows this placeholder, which is no secret.
# Before its query, a URL also ends where the next one starts, as in a list with no spaces.
_URL = re.compile(r'\b\w{2,20}://[^\s"?]*?(?=\b\w{2,20}://|[\s"?]|\Z)(?:\?[^\s"]*)?')
_PUNCTUATION = ".,:;!?')>`\\"
# Libraries quote a URL's path and query without its host, and a request's own query may hold a whole URL.
_SECRET_PARAMETER = re.compile(
    r"([?&][\w.-]{0,30}(?:sig|signature|token|key|secret|password|credential)=)"
    r"""[^\s&"']+""",
    re.IGNORECASE,
)
_ENCODED_URL = re.compile(r"""\bhttps?%3A(?:%2F|/){2}[^\s&"']+""", re.IGNORECASE)


def without_secrets(url: str) -> str:
    """Returns a URL without its credentials and its query, where a signed link keeps its secret."""
    return re.split(r"[?#]", _without_the_user(url), maxsplit=1)[0]


def shown_source(source: str) -> str:
    """A model's source, fit for a reply or a log."""
    return without_secrets(source) if _is_web(source) else text_without_url_secrets(source)


def _without_the_user(url: str) -> str:
    found = [
        match for each in (USER_AND_PASSWORD, _WITH_A_SLASH, _TOKEN_AS_USER) if (match := each.match(url))
    ]
    return found[0][1] + url[max(match.end() for match in found) :] if found else url


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _has_a_secret_user(url: str) -> bool:
    """Outside HTTP, a user with no password is only a name, as in ssh://git@host, and not a token."""
    has_a_token = _is_web(url) and _TOKEN_AS_USER.match(url)
    return _EXAMPLE not in url and bool(
        has_a_token or USER_AND_PASSWORD.match(url) or _WITH_A_SLASH.match(url)
    )


def _without_its_secrets(found: re.Match[str]) -> str:
    url = found[0].rstrip(_PUNCTUATION)
    rest = found[0][len(url) :]
    if _has_a_secret_user(url):
        url = _without_the_user(url)
    path, _, query = url.partition("?")
    # In a bucket's address, a question mark may be a wildcard.
    return (f"{path}?{HIDDEN}" if "=" in query or (query and _is_web(url)) else url) + rest


def _encoded_without_its_secrets(found: re.Match[str]) -> str:
    path, *query = re.split(r"(?i)%3F", found[0], maxsplit=1)
    scheme, slashes, place = re.split(r"(?i)((?:%2F|/){2})", path, maxsplit=1)
    return scheme + slashes + place.rpartition("%40")[2] + f"%3F{HIDDEN}" * len(query)


def text_without_url_secrets(text: str) -> str:
    """Hides the password and the query of every URL in the text.

    `HaizenError` and `host.log` apply this to every message, so their callers need not.
    """
    if "://" in text:
        text = _URL.sub(_without_its_secrets, text)
    if "%3" in text:
        text = _ENCODED_URL.sub(_encoded_without_its_secrets, text)
    return _SECRET_PARAMETER.sub(rf"\1{HIDDEN}", text) if "?" in text else text


def has_a_secret_url(text: str) -> bool:
    """Returns whether a URL in the text has a password or a signature.

    A query like ?raw=true is no secret.
    """
    return bool(_SECRET_PARAMETER.search(text)) or any(map(_has_a_secret_user, _URL.findall(text)))


def text_without_keys(text: str) -> str:
    """Hides keys and the secrets in URLs from a log line, which users' code may have printed."""
    return _IN_TEXT.sub(rf"\1{HIDDEN}", text_without_url_secrets(text))


def bytes_without_keys(data: bytes) -> bytes:
    # Running the pattern on every body would hold the interpreter's lock for 2 ms on each photo.
    may_have_one = any(sign in data for sign in (b"hz_", b"HZ", b"uthorization"))
    return _IN_BYTES.sub(rf"\1{HIDDEN}".encode(), data) if may_have_one else data
