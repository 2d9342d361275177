"""A frame of a stack or a traceback, and whose code it is in."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Tuple

from ddpdoctor.model.problem import Location

NOT_THE_USERS = (
    r"(?i)(?:site|dist)-packages/|/lib(?:64)?/python\d[\d.]*t?(?:\.zip)?/|/python-?\d[\d.]*(?:-\w+)?/lib/"
    r"|^<(?!ipython)|\.(?:pyx|pxi)$|\.exe/|/(?:bin|scripts)/(?:[\w-]+|[\w-]+-script\.py)$"
    r"|(?:^|/)torch/(?:distributed|nn|cuda|multiprocessing|autograd|optim|utils|_\w+)/"
)
THE_DOCTORS = r"/(?:ddpdoctor|(?:ddpdoctor_)?checks)/inside/"
WINDOWS_STANDARD_LIBRARY = (
    r"(?i)(?:\\|^[a-z]:.*/)lib[\\/]+"
    r"(?:(?:inspect|functools|contextlib|runpy|threading|subprocess|socket|selectors|ssl|os|ntpath|shutil"
    r"|genericpath|pathlib|tempfile|argparse|pickle|copy|ast|enum|typing|dataclasses|codecs|tokenize|linecache|queue"
    r"|random|signal|zipfile|tarfile|gzip|warnings|_collections_abc|re|sre_\w+|pdb|bdb|cmd|getpass|glob|csv|bz2"
    r"|lzma|sched|hashlib|_sitebuiltins|abc|base64|code|configparser|copyreg|c?profile|_strptime|datetime|fnmatch"
    r"|gettext|ipaddress|locale|pkgutil|platform|shelve|shlex|site|socketserver|statistics|string|traceback|uuid"
    r"|weakref|_weakrefset|_compression|wave|zipimport)\.py$"
    r"|(?:multiprocessing|importlib|concurrent|asyncio|json|encodings|ctypes|urllib|collections"
    r"|re|logging|http|sqlite3|pathlib|zipfile|xml|email|distutils|unittest|tkinter|tomllib|idlelib)[\\/])"
)
"""There it lies in the `Lib` of a folder of any name. Projects have a `lib` too, so only the modules' names tell."""


@dataclass(frozen=True)
class Frame(Location):
    """One frame of a stack or a traceback, in anybody's code. Its path is spelled as it was read."""

    function: str = ""
    loops: Tuple[Tuple[int, int], ...] = ()
    """The first and the last line of each loop around it that every rank enters, where the source was read."""

    @property
    def location(self) -> Location:
        """The frame as a finding holds it."""
        return Location(self.path, self.line, self.function)

    @property
    def posix_path(self) -> str:
        """The path with forward slashes."""
        return re.sub(r"\\+", "/", self.path)

    @property
    def is_doctors(self) -> bool:
        """Whether it is in the start-up hook or a patch, which only pass the job's calls on."""
        return bool(re.search(THE_DOCTORS, self.posix_path))

    @property
    def is_users(self) -> bool:
        """Whether it is the user's own code: not the standard library, an installed package, a launcher or the hook."""
        is_installed = re.search(NOT_THE_USERS, self.posix_path) or re.search(WINDOWS_STANDARD_LIBRARY, self.path)
        return not (is_installed or self.is_doctors)

    @property
    def package(self) -> str:
        """The installed package that it is in, or ""."""
        found = re.search(r"-packages/(?:[^/]+\.egg/)?(\w+)", self.posix_path)
        return found[1] if found else ""

    def __str__(self) -> str:
        return f"{self.path} line {self.line}" + (f", in {self.function}" if self.function else "")
