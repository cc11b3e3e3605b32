import shutil
import subprocess
import sys
import zipfile

import fpn_det


def test_the_wheel_holds_every_module_preset_and_template(tmp_path, pytestconfig):
    root, source = pytestconfig.rootpath, tmp_path / "source"
    for folder in ("fpn_det", "configs"):
        shutil.copytree(root / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    files = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
    expected = {name if name.startswith("fpn_det/") else f"fpn_det/{name}" for name in files}
    for name in ("setup.cfg", "pyproject.toml"):
        shutil.copy(root / name, source)
    subprocess.run([sys.executable, "-m", "build", "-wnx", "-o", tmp_path, source], check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")
    shutil.rmtree(source)
    script = "from fpn_det.config.library import find; print(find('demo'))"
    found = subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "site", capture_output=True, text=True)
    assert found.stdout.strip() == str(tmp_path / "site/fpn_det/configs/demo.yaml")


def test_every_public_name_can_be_imported():
    assert [getattr(fpn_det, name).__name__ for name in fpn_det.__all__] == fpn_det.__all__
