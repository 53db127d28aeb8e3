import json
import sys
from unittest.mock import Mock

import pytest

from shardckpt.cli import main
from shardckpt.text import log


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["shardckpt", *map(str, arguments)])
        monkeypatch.setattr(log, "handlers", [])
        monkeypatch.setattr(main, "gc", Mock())  # its settings would outlast the test
        with pytest.raises(SystemExit) as exited:
            main.main()
        out, error = capsys.readouterr()
        assert exited.value.code == code, out + error
        return json.loads(out) if "--json" in arguments else out + error

    return run
