"""Real text for the examples: a file of yours, or the language reference that ships with Python."""

import argparse
import re
from pathlib import Path

MIN_CHARACTERS = 2000


def load(path=None):
    if path is None:
        return python_reference()
    data = Path(path).read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None
    if len(text) < MIN_CHARACTERS:
        raise ValueError(f"{path} has {len(text)} characters; training needs {MIN_CHARACTERS}")
    return text


def python_reference():
    """Topics quote each other, so repeats are dropped: they would leak into the held-out tail."""
    from pydoc_data.topics import topics

    paragraphs = (p for name in sorted(topics) for p in re.split(r"\n\s*\n", topics[name]))
    return "\n".join(dict.fromkeys(" ".join(p.split()) for p in paragraphs if p.strip()))


def parse(parser):
    """Adds --text to a parser and parses the command line; `.text` is then the text itself."""
    parser.add_argument("--text", metavar="FILE", help="default: Python's language reference")
    arguments = parser.parse_args()
    try:
        arguments.text = load(arguments.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return arguments


def from_command_line(description):
    return parse(argparse.ArgumentParser(description=description)).text
