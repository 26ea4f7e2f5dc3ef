"""Install the project outside the checkout, from a wheel and from its git URL, and run the README's example."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PREFACE = """
import pathlib, capsa_like
package = pathlib.Path(capsa_like.__file__).resolve().parent
assert package.parent == pathlib.Path.cwd().resolve(), f"{package} is not the installed copy"
assert (package / "py.typed").exists()
"""


def main():
    example = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL))
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
        for name, source in {"wheel": next(Path(folder).glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}.items():
            target = Path(folder, name)
            subprocess.run([*PIP, "install", "--no-deps", "--target", target, source], check=True)
            subprocess.run([sys.executable, "-c", PREFACE + example], cwd=target, check=True)
            print(f"The README's example runs when installed from {name}.")


if __name__ == "__main__":
    main()
