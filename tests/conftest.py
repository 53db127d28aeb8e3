import os

# Before torch is imported: many test processes share a few cores.
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import pytest

pytest.register_assert_rewrite("support")

from support.offline import go_offline

go_offline()

from hypothesis import HealthCheck, settings
from support.s3_server import S3Server
from support.servers import AzureServer, GcsServer, SftpServer

import shardckpt
from shardckpt.api.session import current_session, reset_session
from shardckpt.storage import location

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


SYSTEM_FIXTURES = {"s3_server", "gcs_server", "azure_server", "sftp_server", "disk", "mount"}
EXPECTED_SKIPS = ("needs a GPU",)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail a test that skips for an unexpected reason")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SYSTEM_FIXTURES.intersection(item.fixturenames):
            item.add_marker("system")


def fail_unexpected_skip(report, config):
    if config.getoption("--strict-skips") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not reason.endswith(EXPECTED_SKIPS):
            report.outcome, report.longrepr = "failed", f"This skip is not expected. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(autouse=True)
def session():
    """A fresh one for each test, so that none sees another's plans, buffers or trusted files."""
    reset_session()
    yield current_session()
    shardckpt.release_buffers()


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(location, "BACKOFF_SECONDS", (0.001,) * 3)


@pytest.fixture
def small_shards(monkeypatch):
    """Shards of 256 KiB, so that small states have many."""
    from shardckpt.shards.writing import packing

    monkeypatch.setattr(packing, "SHARD_BYTES", 256 << 10)


@pytest.fixture
def one_writer(monkeypatch):
    """So that file operations come in one order."""
    monkeypatch.setattr("shardckpt.host.machine.threads", lambda in_background=False: 1)


def fixture_for(kind):
    @pytest.fixture(scope="session")
    def serving(tmp_path_factory):
        if missing := kind.missing():
            pytest.skip(f"needs {missing}")
        server = kind(tmp_path_factory.mktemp(kind.__name__))
        server.start()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            yield server
        server.stop()

    return serving


s3_server, gcs_server, azure_server, sftp_server = map(fixture_for, (S3Server, GcsServer, AzureServer, SftpServer))
