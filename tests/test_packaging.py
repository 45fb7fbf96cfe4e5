import shutil
import subprocess
import sys
import zipfile

from tests.runs import ROOT


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    shutil.copytree(ROOT / "m4", tmp_path / "m4", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {path.relative_to(tmp_path).as_posix() for path in (tmp_path / "m4").rglob("*") if path.is_file()}
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True, timeout=120)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("m4/")} == expected
