"""The wheels that PyTorch has published, and which of them suits a machine."""

from __future__ import annotations

from typing import Iterable, NamedTuple, Tuple

Version = Tuple[int, ...]


class Release(NamedTuple):
    """The last release of a series."""

    pythons: tuple[int, int]
    """The oldest and the newest minor of Python 3 that it runs on everywhere."""
    builds: tuple[int, ...]
    """Its CUDA builds for x86-64."""
    default_build: int
    """The one that the default index has for Linux. For Windows and macOS that has the CPU build."""
    torchvision: str
    torchaudio: str


RELEASES = {
    "1.7.1": Release((7, 9), (101, 110), 102, "0.8.2", "0.7.2"),
    "1.8.1": Release((7, 9), (101, 102, 111), 102, "0.9.1", "0.8.1"),
    "1.9.1": Release((7, 9), (102, 111), 102, "0.10.1", "0.9.1"),
    "1.10.1": Release((7, 9), (102, 111, 113), 102, "0.11.2", "0.10.1"),
    "1.11.0": Release((7, 10), (102, 113), 102, "0.12.0", "0.11.0"),
    "1.12.1": Release((7, 10), (102, 113, 116), 102, "0.13.1", "0.12.1"),
    "1.13.1": Release((7, 10), (116, 117), 117, "0.14.1", "0.13.1"),
    "2.0.1": Release((8, 11), (117, 118), 117, "0.15.2", "2.0.2"),
    "2.1.2": Release((8, 11), (118, 121), 121, "0.16.2", "2.1.2"),
    "2.2.2": Release((8, 12), (118, 121), 121, "0.17.2", "2.2.2"),
    "2.3.1": Release((8, 12), (118, 121), 121, "0.18.1", "2.3.1"),
    "2.4.1": Release((8, 12), (118, 121, 124), 121, "0.19.1", "2.4.1"),
    "2.5.1": Release((9, 12), (118, 121, 124), 124, "0.20.1", "2.5.1"),
    "2.6.0": Release((9, 13), (118, 124, 126), 124, "0.21.0", "2.6.0"),
    "2.7.1": Release((9, 13), (118, 126, 128), 126, "0.22.1", "2.7.1"),
    "2.8.0": Release((9, 13), (126, 128), 128, "0.23.0", "2.8.0"),
    "2.9.1": Release((10, 14), (126, 128, 130), 128, "0.24.1", "2.9.1"),
    "2.10.0": Release((10, 14), (126, 128, 130), 128, "0.25.0", "2.10.0"),
    "2.11.0": Release((10, 14), (126, 128, 130), 130, "0.26.0", "2.11.0"),
    "2.12.1": Release((10, 14), (126, 130, 132), 130, "0.27.1", "2.11.0"),
    "2.13.0": Release((10, 14), (126, 130, 132), 130, "0.28.0", "2.11.0"),
    "2.14.1": Release((10, 14), (126, 130, 132), 130, "0.29.1", "2.11.0"),
    "2.15.0": Release((11, 15), (130, 132), 132, "0.29.2", "2.11.1"),
    "2.16.0": Release((11, 15), (132,), 132, "0.29.2", "2.11.1"),
}
COMPANIONS = ("torchvision", "torchaudio")
# A companion refuses to load beside a torch for another CUDA. These serve several releases, and have only these builds.
COMPANION_BUILDS = {
    ("torchaudio", "2.11.0"): (126, 128, 130),
    ("torchaudio", "2.11.1"): (132,),
    ("torchvision", "0.29.2"): (132,),
}
NEWEST_TORCH, NEWEST_PYTHON, NEWEST_CAPABILITY = (2, 16), (3, 15), (12, 1)
# By the first CUDA version that each applies to: the oldest and the newest compute capability that its builds run on.
CAPABILITIES = {
    (10, 1): ((3, 7), (7, 5)),
    (11, 0): ((3, 7), (8, 0)),
    (11, 1): ((3, 7), (8, 9)),
    (11, 8): ((3, 7), (9, 0)),
    (12, 1): ((5, 0), (9, 0)),
    (12, 8): ((7, 5), NEWEST_CAPABILITY),
}
OLDEST_DRIVERS = {11: "450", 12: "525", 13: "580"}
NEW_GLIBC = (2, 28)
X86 = ("", "x86_64", "AMD64")
ARM = ("aarch64", "arm64")
"""As Linux and macOS call it. For Windows' ARM64 the default index has no torch."""


class Machine(NamedTuple):
    """What a wheel has to suit. An empty value is unknown."""

    system: str = ""
    processor: str = ""
    glibc: Version = ()
    python: Version = ()
    driver_cuda: Version = ()
    capabilities: tuple[Version, ...] = ()
    macos: Version = ()
    companions: tuple[str, ...] = ()
    """Those of COMPANIONS that are installed."""


class Wheel(NamedTuple):
    """One release's build for one CUDA version, or with none for CPUs."""

    version: str
    cuda: Version = ()

    @property
    def series(self) -> Version:
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def pythons(self) -> range:
        """The minors of Python 3 that it runs on."""
        oldest, newest = RELEASES[self.version].pythons
        return range(oldest, newest + 1)

    @property
    def is_linuxs_default(self) -> bool:
        """Whether it is the build that the default index has for Linux."""
        return self.cuda == divmod(RELEASES[self.version].default_build, 10)

    def companion(self, name: str) -> str:
        """The release of torchvision or torchaudio that goes with it."""
        return str(getattr(RELEASES[self.version], name))

    def needs_numpy_1(self, system: str) -> bool:
        """Whether it can't use NumPy 2. On Windows that lasted a release longer."""
        return self.series < ((2, 3) if system in ("Linux", "Darwin") else (2, 4))

    @property
    def capabilities(self) -> tuple[Version, Version]:
        """The oldest and the newest compute capability that it runs on."""
        return CAPABILITIES[max(first for first in CAPABILITIES if first <= self.cuda)]

    def suits(self, machine: Machine) -> bool:
        """Whether it installs and works on the machine, as far as that is known."""
        if machine.python and machine.python[1] not in self.pythons:
            return False
        if not self._is_built_for(machine):
            return False
        if machine.system == "Windows" and not self._works_on_windows():
            return False
        if not self.cuda:
            return True
        oldest, newest = self.capabilities
        builds = filter(None, (COMPANION_BUILDS.get((name, self.companion(name))) for name in machine.companions))
        if any(self.cuda not in [divmod(build, 10) for build in offered] for offered in builds):
            return False
        runs = not machine.driver_cuda or driver_runs(machine.driver_cuda, self.cuda)
        return runs and all(oldest <= capability <= newest for capability in machine.capabilities)

    def _is_built_for(self, machine: Machine) -> bool:
        """Whether it and its companions exist for the machine's processor, and its C library or macOS."""
        is_arm = machine.processor in ARM
        if is_arm and (self.series < (1, 11) or (machine.system == "Darwin" and machine.python == (3, 7))):
            return False
        if machine.system != "Darwin":
            needs_new_glibc = self.series >= ((2, 6) if is_arm else (2, 7)) or self.cuda >= (12, 6)
            return not (needs_new_glibc and () < machine.glibc < NEW_GLIBC)
        needs_macos_14 = self.series >= (2, 12) or (self.series == (2, 10) and machine.python >= (3, 14))
        if needs_macos_14 and () < machine.macos < (14,):
            return False
        return machine.processor != "x86_64" or self.series <= (2, 2)

    def _works_on_windows(self) -> bool:
        """Whether it is built for Windows, has env:// (from 1.8), and a Gloo that starts."""
        was_built = self.cuda != (10, 2) or self.series < (1, 11)
        return was_built and self.series >= (1, 8) and not gloo_has_no_transport(self.series)


def gloo_has_no_transport(torch: Version) -> bool:
    """Whether a Windows release has a Gloo that can't start."""
    return (2, 8) <= torch[:2] <= (2, 10)


def gloo_crashes_on_cuda(torch: Version) -> bool:
    """Whether a Windows release dies in Gloo's all-reduce of CUDA tensors, which is not built there from 2.8.

    That was seen up to 2.12. No later release is known to have it back, so they all count.
    """
    return torch[:2] >= (2, 8)


def driver_runs(driver_cuda: Version, build_cuda: Version) -> bool:
    """Whether a driver runs a build. From CUDA 11, it also runs the later minors of its own major."""
    return driver_cuda[0] >= build_cuda[0] if build_cuda[0] >= 11 else driver_cuda[:2] >= build_cuda[:2]


def wheels(cuda: bool) -> list[Wheel]:
    """List the published CUDA wheels, or the CPU ones, oldest first."""
    if not cuda:
        return [Wheel(version) for version in RELEASES]
    return [Wheel(version, divmod(build, 10)) for version, release in RELEASES.items() for build in release.builds]


def best_wheel(candidates: Iterable[Wheel], machine: Machine, installed: Version = ()) -> Wheel | None:
    """Return the wheel that suits the machine and is nearest to the installed release, or else the newest.

    The user's code was written for the installed release.
    """
    series = [wheel.series for wheel in wheels(cuda=False)]
    place = sum(known < installed[:2] for known in series)

    def drawbacks(wheel: Wheel) -> tuple[object, ...]:
        beyond_the_driver = wheel.cuda > machine.driver_cuda > ()
        return (
            # Their default store needs libuv, which they lack.
            machine.system == "Windows" and (2, 4) <= wheel.series <= (2, 6) and wheel.series != installed[:2],
            abs(series.index(wheel.series) - place) if installed else 0,
            not machine.driver_cuda and wheel.cuda >= (13,),
            bool(wheel.cuda) and not machine.capabilities and wheel.capabilities[1] < NEWEST_CAPABILITY,
            -series.index(wheel.series),
            beyond_the_driver,
            wheel.cuda if beyond_the_driver else [-part for part in wheel.cuda],
        )

    return min((wheel for wheel in candidates if wheel.suits(machine)), key=drawbacks, default=None)
