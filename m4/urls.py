"""URLs that may hold a secret, in their user part or their query. It goes to that URL and nowhere else."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self
from urllib.parse import quote, unquote

import yaml

MARK = "REDACTED"
# Whole URLs, one a line, that stand in for their public forms in a config.
VARIABLE = "VLOOM_URLS"

_SCHEME = r"(?<![\w+.-])(?:[a-z][\w+.-]{0,20}://|https?:/(?!/))"
# The second form is a password with a raw slash in it, which cannot be a port.
_USER = re.compile(rf"({_SCHEME})([^/?#]*|[^/@:\[]*:(?![\d{{}},.]*(?:[/?#]|$))[^@]*)@", re.IGNORECASE)
# A message may have cut the URL off inside its password.
_CUT_USER = re.compile(r"(^https?://)[^/@:\[?]*:(?!\d*(?:\W|$))[^@]*$", re.IGNORECASE)
_IN_TEXT = re.compile(rf"{_SCHEME}[^\s\"<>]*[^\s\"'<>.,:;)\]}}`]", re.IGNORECASE)
_WEB = re.compile(r"https?:/", re.IGNORECASE)
# Any parameter is hidden, unless both its name and its value are of a kind that only chooses a file.
_HARMLESS = re.compile(
    r"(id|v|version|part|shard|page|split|format|export|download|dl|raw|gid|[wh]|width|height|size)=[\w.,:{}-]{0,12}"
)
# These are known to say who asks and until when, and not what for. Any other may tell two files apart.
_CREDENTIAL = re.compile(
    r"x-(amz|goog|oss)-(algorithm|credential|date|expires|signedheaders|signature(-version)?|security-token)"
    r"|sig|signature|expires|policy|key-pair-id|keyname|(aws|oss)accesskeyid|googleaccessid|hmac|jwt|password|secret"
    r"|(access|auth|private|security)[_-]?token|api[_-]?key|authorization|temp_url_(sig|expires)"
    # Azure's shared access signatures.
    r"|s[vsrptei]|srt|spr|sip|sdd|sk(oid|tid|[tesv])"
)
# Where the path names a file. To a script, these may say which file.
_CREDENTIAL_OF_A_FILE = ("token", "key", "auth")
_FILE = re.compile(r"://[^/]*/.*\.(?!php$|aspx?$|ashx$|cgi$|jsp$|do$)\w+$", re.IGNORECASE)


class Url(str):
    """As a string it is the public form, so printing, formatting, JSON and YAML are safe. Only requests use `private`.

    The public form is the same after a signature is renewed, and differs where the query names another file.
    """

    private: str

    def __new__(cls, text: str) -> Self:
        private = _USER.sub(_with_quoted_user, private_form(text))
        url = super().__new__(cls, "::".join(_public(link) for link in _links(private)))
        url.private = private
        return url

    def __getnewargs__(self) -> tuple[str]:
        return (self.private,)

    @property
    def has_secret(self) -> bool:
        return self.private != self

    @property
    def is_redacted(self) -> bool:
        """Whether it was read from a public form, and so cannot be requested."""
        return bool(re.search(rf"(?:://|[?&]){MARK}(?:-\w+)?(?:[@&]|::|$)", self.private))

    @property
    def location(self) -> str:
        """The public form, without the query."""
        return split_query(self)[0]

    @property
    def short_name(self) -> str:
        """The end of the path, and what of the query can be shown."""
        location, parameters = split_query(self)
        end = location.rstrip("/").rpartition("/")[2]
        end = end.rpartition("@")[2] if end.startswith(MARK) else end
        return "?".join(filter(None, [end, "&".join(filter(_HARMLESS.fullmatch, parameters))]))

    def without_credentials(self) -> str:
        """What says which file it is. That may still be secret, so it is for hashing and comparing."""
        location, parameters = split_query(self.private)
        return joined(self.location, [each for each in parameters if not _is_credential(each, location)])

    def hidden_in(self, text: str) -> str:
        """Another library's words about this URL, which may quote any piece of it."""
        if not self.has_secret:
            return without_secrets(text)
        users = [found[2] for found in _USER.finditer(self.private) if _is_secret_user(found)]
        hidden = [each for link in _links(self.private) for each in split_query(link)[1] if not _is_shown(each)]
        pieces = [*users, *(user.partition(":")[2] for user in users), *(each.split("=", 1)[-1] for each in hidden)]
        forms = {form for piece in pieces for form in (piece, unquote(piece), quote(piece, safe="")) if len(form) > 3}
        text = without_secrets(text, [self])
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, MARK)
        return text


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    yaml.add_representer(Url, lambda dumper, url: dumper.represent_str(str(url)), _dumper)


def guarded(text: str) -> str:
    """A `Url` if it is one. Any other path stays as it is."""
    return Url(text) if "://" in text and not isinstance(text, Url) else text


def private_form(text: str) -> str:
    return text.private if isinstance(text, Url) else text


def is_url(text: str) -> bool:
    return bool(re.fullmatch(rf"(?:\w+::)*{_SCHEME}\S+", text, re.IGNORECASE))


def split_query(url: str) -> tuple[str, list[str]]:
    """The location and the parameters. Outside the web a question mark may be a glob's."""
    user = _USER.match(url)
    mark = r"\?|#(?=.*=)" if _WEB.search(url) else rf"\?(?=[\w%-]+=|{MARK})"
    found = re.compile(mark).search(url, user.end() if user else 0)
    return (url[: found.start()], url[found.end() :].split("&")) if found else (str(url), [])


def joined(location: str, parameters: list[str]) -> str:
    return f"{location}{'&' if '?' in location else '?'}{'&'.join(parameters)}" if parameters else location


def urls_in(text: str) -> list[Url]:
    return [Url(found) for found in _IN_TEXT.findall(text)]


def without_secrets(text: str, known: Iterable[Url] = ()) -> str:
    """Any text, with each URL in its public form. Where a URL ends is a guess, but for those that are `known`."""
    return _IN_TEXT.sub(_shown_in_text, with_public(text, known)) if ":/" in text else text


def with_public(text: str, known: Iterable[Url]) -> str:
    for url in sorted(known, key=lambda url: -len(url.private)):
        text = text.replace(url.private, url)
    return text


def with_secrets(text: str) -> str:
    """With the whole form of each URL that the environment has."""
    if MARK not in text or not (whole := {str(url): url.private for url in from_environment()}):
        return text
    pattern = "|".join(rf"{re.escape(url)}(?![\w-])" for url in sorted(whole, key=len, reverse=True))
    return re.sub(pattern, lambda found: whole[found[0]], private_form(text))


def whole(url: str) -> str:
    """The URL in the environment that has this public form, if any. Within another, it would go to another host."""
    return next((each for each in reversed(from_environment()) if each == private_form(url)), url)


def from_environment() -> list[Url]:
    urls = (Url(line.strip()) for line in os.environ.get(VARIABLE, "").splitlines())
    return [url for url in urls if url.has_secret]


def each_string(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of plain dicts and lists, with their strings changed. Keys stay."""
    if type(value) is dict:
        return {key: each_string(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(each_string(item, change) for item in value)
    return change(value) if isinstance(value, str) else value


def public_values(value: Any) -> Any:
    """Settings, with the public form of each that is a URL."""
    return each_string(value, lambda text: str(Url(text)) if is_url(text) else text)


def urls_among(value: Any, key: str = "") -> Iterator[tuple[str, Url]]:
    """The settings that are URLs, with their dotted keys."""
    if isinstance(value, Url) or (isinstance(value, str) and is_url(value)):
        yield key[1:], Url(value)
    for name, item in value.items() if type(value) is dict else enumerate(value) if type(value) is list else ():
        yield from urls_among(item, f"{key}.{name}")


def _links(url: str) -> list[str]:
    """fsspec chains URLs, as in `zip://a.csv::https://host/all.zip`."""
    return re.split(r"::(?=\w+://)", url)


def _public(link: str) -> str:
    location, parameters = split_query(link)
    hidden = [each for each in parameters if not _is_shown(each)]
    telling = [each for each in hidden if not _is_credential(each, location)]
    shown = [each for each in parameters if _is_shown(each)] + [_mark("&".join(telling))] * bool(hidden)
    return _USER.sub(_with_hidden_user, location) + ("?" + "&".join(shown) if parameters else "")


def _shown_in_text(found: re.Match[str]) -> str:
    return _CUT_USER.sub(rf"\1{MARK}", Url(found[0]))


def _is_shown(parameter: str) -> bool:
    return not parameter or bool(_HARMLESS.fullmatch(parameter) or re.fullmatch(rf"{MARK}(-\w+)?(:\d+)?", parameter))


def _is_credential(parameter: str, location: str) -> bool:
    name = parameter.partition("=")[0].lower()
    return bool(_CREDENTIAL.fullmatch(name) or (name in _CREDENTIAL_OF_A_FILE and _FILE.search(location)))


def _is_secret_user(found: re.Match[str]) -> bool:
    """`abfs://container@account` and `github://owner:repo@commit` name no user."""
    scheme, user = found.groups()
    if re.fullmatch(rf"{MARK}(-\w+)?", user):
        return False
    return bool(_WEB.match(scheme)) or (":" in user and not scheme.startswith("git"))


def _with_hidden_user(found: re.Match[str]) -> str:
    """Two users may get different files at one path."""
    return f"{found[1]}{_mark(found[2].partition(':')[0] * (':' in found[2]))}@" if _is_secret_user(found) else found[0]


def _with_quoted_user(found: re.Match[str]) -> str:
    user = re.sub(r"[/?#@]", lambda raw: quote(raw[0], safe=""), found[2]) if _WEB.match(found[1]) else found[2]
    return f"{found[1]}{user}@"


def _mark(telling: str) -> str:
    return f"{MARK}-{hashlib.sha256(telling.encode(errors='replace')).hexdigest()[:10]}" if telling else MARK
