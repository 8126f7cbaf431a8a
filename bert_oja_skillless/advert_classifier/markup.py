"""An HTML advert as the plain text that a reader sees, with a blank line between its blocks."""

import html
import io
import re
from collections.abc import Mapping

from lxml import etree

from advert_classifier.stray_markup import escape_strays
from shared.errors import RequestError
from shared.values import well_formed

_BLOCKS = frozenset(
    """address article aside blockquote button caption center dd details div dl dt fieldset
    figcaption figure footer form h1 h2 h3 h4 h5 h6 header hr legend li main nav ol option p pre
    section summary table td textarea th tr ul""".split()  # noqa: SIM905
)
_UNSEEN = frozenset(("iframe", "script", "style", "template", "xml"))
_UNSEEN_IN_SVG = frozenset(("defs", "desc", "metadata", "title"))
# A hidden html or body is revealed by a script. The others have no end tag, but the parser keeps
# them open, so hiding one would hide all the text after it.
_NEVER_HIDDEN = frozenset(("html", "body", "embed", "source", "track", "wbr"))
_DISPLAY = re.compile(r"(?<![\w-])display\s*:\s*(\w+)", re.IGNORECASE)
_LAYOUT_TAG = re.compile(rf"</?(?:br|{'|'.join(sorted(_BLOCKS))})[\s/>]", re.IGNORECASE)
_SPACES = re.compile(r"\s+")
# An opening tag alone may be the advert's own words: "You know &lt;div&gt;".
_ESCAPED_TAG = re.compile(
    r"&lt;(?:br\b|(?:/|(?<=^&lt;))(?:p|div|ul|ol|li|h\d|strong|b|span)\b)", re.IGNORECASE
)
# Job feeds wrap an advert in this, and what it holds is HTML.
_CDATA = re.compile(r"<!\[CDATA\[(.*?)(?:\]\]>|\Z)", re.DOTALL | re.IGNORECASE)
# Browsers break the line at these even with no opening tag, where the parser drops them.
_STRAY_ENDS = re.compile(r"</(?:br|p)>", re.IGNORECASE)
_DEEPEST = 1000  # each end tag costs the parser a search through the open elements
_WINDOW = 16_384  # bytes, so that other threads run while a long advert is parsed


def _is_hidden(attributes: Mapping[str, str]) -> bool:
    if displays := _DISPLAY.findall(dict(attributes).get("style", "")):
        return displays[-1].lower() == "none"
    return "hidden" in attributes and attributes["hidden"] != "until-found"


class _PlainText:
    """The target of the parser's events. No tree is built."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._text = io.StringIO()
        self._gap = ""  # the white space that is due before the next word
        self._depth = self._preformatted = self._in_svg = 0
        self._hidden_from: int | None = None

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._depth += 1
        if self._depth > _DEEPEST:
            message = f"{self._name} has HTML elements nested more than {_DEEPEST:,} deep"
            raise RequestError(message, parameter=self._name)
        self._preformatted += tag == "pre"
        self._in_svg += tag == "svg"
        if self._hidden_from is not None:
            return
        unseen = tag in _UNSEEN or (self._in_svg and tag in _UNSEEN_IN_SVG)
        if unseen or (tag not in _NEVER_HIDDEN and _is_hidden(attributes)):
            self._hidden_from = self._depth
        elif self._is_block(tag):
            self._gap = "\n\n"
        elif tag == "br":
            self._break_line()

    def end(self, tag: str) -> None:
        if self._hidden_from == self._depth:
            self._hidden_from = None
        elif self._hidden_from is None and self._is_block(tag):
            self._gap = "\n\n"
        self._preformatted -= tag == "pre"
        self._in_svg -= tag == "svg"
        self._depth -= 1

    def _break_line(self) -> None:
        self._gap = "\n\n" if "\n" in self._gap else "\n"

    def _is_block(self, tag: str) -> bool:
        return tag in _BLOCKS or tag == ("text" if self._in_svg else "title")

    def data(self, text: str) -> None:
        if self._hidden_from is not None:
            return
        for start in range(0, len(text), _WINDOW):
            part = text[start : start + _WINDOW]
            for number, line in enumerate(part.split("\n") if self._preformatted else [part]):
                if number:
                    self._break_line()
                self._write(_SPACES.sub(" ", line))

    def _write(self, line: str) -> None:
        if line.startswith(" "):
            self._gap = self._gap or " "
        if words := line.strip():
            self._text.write(self._gap + words if self._text.tell() else words)
            self._gap = " " if line.endswith(" ") else ""

    def close(self) -> str:
        return self._text.getvalue()


def plain_text(advert: str, name: str = "inputs") -> str:
    """`name` is the advert's place in the request, for a refusal."""
    advert = _CDATA.sub(r"\1", advert)
    if "<" not in advert and _ESCAPED_TAG.search(advert.lstrip()):
        # Some job boards escape the whole advert once more.
        advert = _CDATA.sub(r"\1", html.unescape(advert))
    advert = escape_strays(advert)
    if _LAYOUT_TAG.search(advert):
        advert = _STRAY_ENDS.sub(r"\g<0><br>", advert)
    else:
        advert = f"<pre>{advert}"  # its own line breaks are the only layout that it has
    content = well_formed(advert).encode()
    parser = etree.HTMLParser(target=_PlainText(name), encoding="utf-8", huge_tree=True)
    for start in range(0, len(content), _WINDOW):
        parser.feed(content[start : start + _WINDOW])
    return str(parser.close())
