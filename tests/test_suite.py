"""The rules of the test suite itself."""

import shutil
import subprocess
import sys

from support.files import ROOT


def test_in_ci_only_an_expected_skip_passes(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_package')\n")
    (tmp_path / "test_tests.py").write_text(
        "import pytest\ndef test_gpu(): pytest.skip('needs a GPU')\ndef test_root(): pytest.skip('needs root')\n"
    )
    command = [sys.executable, "-m", "pytest", "--strict-skips", "--continue-on-collection-errors"]
    command += ["-o", f"pythonpath={ROOT / 'tests'}"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 skipped, 1 error" in printed
