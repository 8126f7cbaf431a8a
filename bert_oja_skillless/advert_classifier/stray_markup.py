"""Escape each `<` that opens no tag, since a parser would drop the text from there to a `>`."""

import re

from lxml.html import defs

_MARKUP = re.compile(
    r"""
      (?P<kept> <!(?=--) .*? (?:-->|\Z)                       # a comment
        | <(?P<raw>script|style)(?=[\s/>]) .*? (?:</(?P=raw)|\Z)
        | <(?:!\[?|\?)[a-z] [^<>]*+ > )                       # <!DOCTYPE>, <![endif]>, <?xml?>
    | </? (?P<name>[a-z][a-z0-9:_-]*+)
      (?P<attributes> [\s/] (?: =\s*"[^"]*+" | =\s*'[^']*+' | [^<>] )*+ )? (?P<end>>)?
    | <
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_END_TAG = re.compile(r"</([a-z][a-z0-9:_-]*+)", re.IGNORECASE)
# These are tags even with no end tag. An unclosed title is not: it would swallow all that follows.
_ELEMENTS = (defs.tags | {"main", "nobr", "picture"}) - {"title"}
_LIKE_VARIABLES = frozenset("abiqsu")  # "a<b and c>d"
_QUOTED_ATTRIBUTE = re.compile(r"""[\w-]{2,}=["']""")
_REAL_ATTRIBUTE = re.compile(
    r"""\w\w=|=\s*["']|\b(?:class|style|href|hidden|download|item|data-|ng-)|/$""", re.IGNORECASE
)


def escape_strays(advert: str) -> str:
    closed = {found[1].lower() for found in _END_TAG.finditer(advert)}

    def is_tag(found: re.Match[str]) -> bool:
        name, attributes = (found["name"] or "").lower(), (found["attributes"] or "").strip()
        if not found["end"]:  # a tag only if it was cut short, as at the end of an export's cell
            return name in _ELEMENTS and bool(_QUOTED_ATTRIBUTE.match(attributes))
        if attributes.startswith("//") or name.endswith(":"):  # <https://example.com>
            return False
        if _REAL_ATTRIBUTE.search(attributes):
            return True
        if attributes and name in _LIKE_VARIABLES:
            return False
        # Word's elements have a prefix. What remains is text such as "List<String>".
        return name in _ELEMENTS or name in closed or ":" in name

    def escaped(found: re.Match[str]) -> str:
        return found[0] if found["kept"] or is_tag(found) else found[0].replace("<", "&lt;")

    return _MARKUP.sub(escaped, advert)
