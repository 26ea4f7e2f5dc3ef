"""Create .venv with the project and one of its extras. `make` runs this with the user's own Python."""

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

VENV = Path(".venv")
PYTHON = str(VENV / "bin" / "python")
PIP = [PYTHON, "-m", "pip", "--disable-pip-version-check"]
INSTALL = [*PIP, "install", "--quiet", "--no-compile"]  # most of these packages' files are never imported
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def new_enough(version):
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= (2, 11)


def share_installed_torch():
    """Let .venv see the packages of this Python, if torch is among them. Its own packages come first.

    --system-site-packages would not do: it skips a virtual environment that this Python belongs to.
    """
    if (spec := importlib.util.find_spec("torch")) and new_enough(importlib.metadata.version("torch")):
        site_packages = sysconfig.get_path("purelib", "venv", {"base": VENV})
        (Path(site_packages) / "installed_torch.pth").write_text(str(Path(spec.origin).parents[1]))


def install_cpu_torch():
    """On Linux, plain `torch` is a CUDA build of several GB. Look in pip's own sources first, then in PyTorch's."""
    for source in ([], ["--index-url", CPU_INDEX, "--retries", "0", "--timeout", "10"]):
        listed = output(*PIP, "index", "versions", "torch", *source).replace(",", " ").split()
        builds = [version for version in listed if version.endswith("+cpu")]
        if builds and new_enough(builds[0]):
            extra_index = ["--extra-index-url", CPU_INDEX] if source else []
            subprocess.run([*INSTALL, f"torch=={builds[0]}", *extra_index], check=True)
            return
    print("No CPU build of torch was found, so pip will take the default one.", flush=True)


def main(extra):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Python 3.11 or newer is needed. Name one, as in: make demo PYTHON=python3.12")
    print(f"Setting up {VENV} ...", flush=True)
    if not Path(PYTHON).exists():
        venv.create(VENV, with_pip=True, symlinks=True)
        share_installed_torch()
    gpu = shutil.which("nvidia-smi") and "GPU" in output("nvidia-smi", "-L")
    if sys.platform == "linux" and not gpu and not output(*PIP, "show", "torch"):
        install_cpu_torch()
    subprocess.run([*INSTALL, "--editable", f".[{extra}]"], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
