"""Commands that install torch with the examined interpreter's own installer."""

from __future__ import annotations

from ddpdoctor import Case, Remedy, Step

SELECTOR = "https://pytorch.org/get-started/locally/"


def pip_install(case: Case, *arguments: str) -> tuple[str, ...]:
    """PyTorch no longer publishes conda packages, so a torch from conda is replaced by a wheel."""
    if case.installer == "uv":
        return (case.shell.command("uv", "pip", "install", "--python", case.python, *arguments),)
    remove = (case.shell.command("conda", "remove", "--force", "pytorch"),) if case.installer == "conda" else ()
    return (*remove, case.shell.command(case.python, "-m", "pip", "install", *arguments))


def _installing(case: Case, summary: str, *arguments: str) -> Remedy:
    for_a_gpu = Step(f"For a GPU, add the --index-url that {SELECTOR} gives.")
    return Remedy(summary, steps=(Step("", pip_install(case, *arguments)), for_a_gpu))


def install_torch(case: Case) -> Remedy:
    return _installing(case, "install torch here.", "torch")


def reinstall_torch(case: Case) -> Remedy:
    return _installing(case, "reinstall torch.", "--force-reinstall", "torch")


def upgrade_torch(case: Case, summary: str) -> Remedy:
    return _installing(case, summary, "--upgrade", "torch")


def install_release(case: Case, version: str, summary: str) -> Remedy:
    return _installing(case, summary, f"torch=={version}")


def install_cuda_build(case: Case) -> Remedy:
    return _installing(case, "on a machine with NVIDIA GPUs, install a CUDA build.", "--force-reinstall", "torch")


def install_fitting_build(case: Case, summary: str) -> Remedy:
    return _installing(case, summary, "--force-reinstall", "torch")
