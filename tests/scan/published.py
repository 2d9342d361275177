"""Published sources, downloaded once with pip and unpacked."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.lab.pythons import CACHE


def published_source(name, version):
    folder = CACHE / "sources" / f"{name}-{version}"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as scratch:
            # Their setup.py imports torch, which a build environment would have to download.
            download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "--dest", scratch]
            done = subprocess.run([*download, f"{name}=={version}"], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"pip can't download {name} {version}: {done.stderr.strip()[-200:]}")
            (archive,) = Path(scratch).iterdir()
            shutil.unpack_archive(archive, Path(scratch, "source"), "zip" if archive.suffix == ".whl" else None)
            folder.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(Path(scratch, "source"), folder)
    return folder
