"""GCS, on gcp-storage-emulator."""

from bench.buckets import compare
from bench.measure import Settings
from tests.support.servers import GcsServer


def main(settings: Settings) -> None:
    compare(GcsServer(settings.folder), settings)
