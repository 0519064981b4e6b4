"""Install the package as users do, and run the demo outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from PIL import Image

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and not name.startswith("GIT_")}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist, which is thus tested too
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def as_repository(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *settings, "commit", "-m", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_repository])
def test_installed_package_runs_the_demo(tmp_path, package):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*build", "dist"))
    shutil.copy(ROOT / ".gitignore", source)
    venv.create(environment, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv" if sys.version_info >= (3, 11) else "posix_prefix", {"base": environment})
    # This lends the heavy dependencies. An editable install among them stays unseen: .pth files do not nest.
    Path(paths["purelib"], "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = Path(paths["scripts"], "python")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, package(source), cwd=tmp_path)

    installed = Path(paths["purelib"], "monai_gpu")
    wanted = {path.relative_to(source / "monai_gpu") for path in (source / "monai_gpu").rglob("*.*")}
    assert Path("py.typed") in wanted
    assert [path for path in wanted if not (installed / path).exists()] == []
    assert not (installed.parent / "tests").exists()
    shutil.rmtree(source)

    assert "patches/s" in run(Path(paths["scripts"], "monai-gpu"), "demo", "--steps", "3", cwd=tmp_path)
    with Image.open(tmp_path / "monai_gpu_demo" / "batch.png") as picture:
        assert len(picture.getcolors(2**24)) > 100
