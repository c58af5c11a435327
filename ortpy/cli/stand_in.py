"""ortpy stand-in"""

from __future__ import annotations

import base64
import hashlib
import os
import re
import zipfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from ortpy.cli.terminal import say, to_json
from ortpy.dropin import API_VERSION
from ortpy.runtime.files import replacing

# The normal forms of PEP 440, without epochs: what may stand in the name of a wheel.
_NUMBER = r"(0|[1-9]\d*)"
VERSION = re.compile(
    rf"{_NUMBER}(\.{_NUMBER})*((a|b|rc){_NUMBER})?(\.post{_NUMBER})?(\.dev{_NUMBER})?"
    r"(\+[a-z\d]+(\.[a-z\d]+)*)?",
    re.ASCII,
)

MODULE = """\
'''Not onnxruntime: a stand-in, written by `ortpy stand-in`, that answers this import with ortpy.'''

try:
    from ortpy.dropin import take_over
except ModuleNotFoundError as error:
    if error.name not in ("ortpy", "ortpy.dropin"):
        raise
    raise ModuleNotFoundError(
        "This onnxruntime is a stand-in for ortpy, which is not installed. Install ortpy from its "
        "checkout, its git URL or a wheel of it (the package of that name on PyPI is someone "
        "else's). Or return to the real one: pip install --force-reinstall onnxruntime",
        name="ortpy",
    ) from None

take_over("{version}")
"""
# It must not require ortpy: pip would fetch the package of that name from PyPI.
METADATA = """\
Metadata-Version: 2.1
Name: onnxruntime
Version: {version}
Summary: A stand-in that answers `import onnxruntime` with ortpy, which is installed separately
Classifier: Private :: Do Not Upload
"""
WHEEL = """\
Wheel-Version: 1.0
Generator: ortpy
Root-Is-Purelib: true
Tag: py3-none-any
"""


def version(text: str) -> str:
    if not VERSION.fullmatch(text):
        raise ArgumentTypeError(f"expected a version such as {API_VERSION}, not {text!r}")
    return text


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="where to write the wheel")
    parser.add_argument(
        "--version",
        metavar="X",
        type=version,
        default=API_VERSION,
        help=f"the onnxruntime to pass for, if a library pins one (default {API_VERSION})",
    )


def main(args: Namespace) -> int:
    os.makedirs(args.folder, exist_ok=True)
    path = os.path.join(args.folder, f"onnxruntime-{args.version}-py3-none-any.whl")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as wheel:
        for name, text in _contents(args.version).items():
            member = zipfile.ZipInfo(name)  # undated, so that a lock file's hash of it stays true
            member.create_system, member.external_attr = 3, 0o100644 << 16  # Unix, rw-r--r--
            wheel.writestr(member, text)
    if args.json:
        print(to_json({"wheel": path, "version": args.version}))
    else:
        say(f"Wrote {path}", "Install it with `pip install --force-reinstall`, or with `uv add`.")
    return 0


def _contents(version: str) -> dict[str, str]:
    info = f"onnxruntime-{version}.dist-info"
    files = {
        "onnxruntime/__init__.py": MODULE.format(version=version),
        f"{info}/METADATA": METADATA.format(version=version),
        f"{info}/WHEEL": WHEEL,
        f"{info}/top_level.txt": "onnxruntime\n",
    }
    rows = [f"{name},sha256={_digest(text)},{len(text)}\n" for name, text in files.items()]
    return files | {f"{info}/RECORD": "".join([*rows, f"{info}/RECORD,,\n"])}


def _digest(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
