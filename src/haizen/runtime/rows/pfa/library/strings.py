"""PFA's string functions, s.*."""

import operator

from haizen.runtime.rows.pfa.library.signatures import define
from haizen.runtime.rows.pfa.types import BOOLEAN, INT, LONG, STRING, ArrayOf
from haizen.runtime.rows.pfa.values import check_length


def _join(parts: list[str], separator: str) -> str:
    check_length(sum(map(len, parts)) + len(separator) * len(parts))
    return separator.join(parts)


def _replace_all(text: str, original: str, replacement: str) -> str:
    check_length(len(text) + text.count(original) * len(replacement))
    return text.replace(original, replacement)


define("s.len", len, INT, s=STRING)
define("s.substr", lambda s, start, end: s[start:end], STRING, s=STRING, start=INT, end=INT)
define("s.contains", operator.contains, BOOLEAN, haystack=STRING, needle=STRING)
define("s.index", str.find, INT, haystack=STRING, needle=STRING)
define("s.rindex", str.rfind, INT, haystack=STRING, needle=STRING)
define("s.startswith", str.startswith, BOOLEAN, haystack=STRING, needle=STRING)
define("s.endswith", str.endswith, BOOLEAN, haystack=STRING, needle=STRING)
define("s.join", _join, STRING, array=ArrayOf(STRING), sep=STRING)
define("s.split", lambda s, sep: s.split(sep) if sep else [], ArrayOf(STRING), s=STRING, sep=STRING)
define("s.int", str, STRING, x=LONG)
define("s.concat", lambda x, y: _join([x, y], ""), STRING, x=STRING, y=STRING)
define("s.lower", str.lower, STRING, s=STRING)
define("s.upper", str.upper, STRING, s=STRING)
define("s.strip", str.strip, STRING, s=STRING, chars=STRING)
define("s.lstrip", str.lstrip, STRING, s=STRING, chars=STRING)
define("s.rstrip", str.rstrip, STRING, s=STRING, chars=STRING)
define("s.replaceall", _replace_all, STRING, s=STRING, original=STRING, replacement=STRING)
