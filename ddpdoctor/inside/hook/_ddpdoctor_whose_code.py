"""The one rule for whether a file is the user's own code. The hook and the doctor both use it."""

from __future__ import annotations

import os
import re
from typing import Sequence

INSTALLED = r"(?i)(?:site|dist)-packages/|^<(?!ipython)|\.(?:pyx|pxi)$"
THE_DOCTORS = r"/(?:ddpdoctor|(?:ddpdoctor_)?checks)/inside/"
USUALLY_PYTHONS_OWN = (
    r"(?i)/lib(?:64)?/python\d[\d.]*t?(?:\.zip)?/|/python-?\d[\d.]*(?:-\w+)?/lib/"
    r"|\.exe/|/(?:bin|scripts)/(?:[\w-]+|[\w-]+-script\.py)$"
    r"|(?:^|/)torch/(?:distributed|nn|cuda|multiprocessing|autograd|optim|utils|_\w+)/"
)
"""The standard library, the stubs that pip makes, and a checkout of torch."""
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
SHORTENED_LIBRARIES = (
    r"(?:threading|queue|selectors|subprocess|socket|ssl|runpy|contextlib|functools|pdb|bdb|cmd|getpass|shutil|gzip"
    r"|pickle|genericpath|pathlib|zipfile|tarfile|tempfile)\.py$"
    r"|(?:multiprocessing|concurrent|asyncio|importlib|logging|http|urllib\d?|json|re|requests|httpx|httpcore|filelock"
    r"|torch\w*|(?:pytorch_)?lightning\w*|transformers|accelerate|deepspeed|datasets|huggingface_hub|peft|trl|tqdm"
    r"|numpy|pandas|PIL|fsspec|wandb|hydra|click|fire|ray|triton|mm(?:cv|engine))[/\\]"
)


def is_users(path: str, pythons_own: Sequence[str] = ()) -> bool:
    """Whether a file is not in the standard library, an installed package, a launcher's stub or the doctor.

    `pythons_own` are the interpreter's own folders. Outside the job they are unknown, and the path has to tell.
    """
    posix_path = re.sub(r"\\+", "/", path)
    if re.search(INSTALLED, posix_path) or re.search(THE_DOCTORS, posix_path):
        return False
    if pythons_own:
        return not is_in(path, *pythons_own)
    return not (re.search(USUALLY_PYTHONS_OWN, posix_path) or re.search(WINDOWS_STANDARD_LIBRARY, path))


def from_py_spys_text(path: str) -> str:
    """Mark a library's path for `is_users`. py-spy's text shortens a path to its package, so only the name tells."""
    return f"<library>/{path}" if re.match(SHORTENED_LIBRARIES, path) else path


def is_in(path: str, *folders: str) -> bool:
    """Whether a file is below one of the folders. Windows spells the same folder both Lib and lib."""
    file = os.path.normcase(os.path.abspath(path))
    return any(file.startswith(os.path.normcase(os.path.join(folder, ""))) for folder in folders)
