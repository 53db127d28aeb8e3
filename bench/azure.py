"""Azure, on Azurite."""

from bench.buckets import compare
from bench.measure import Settings
from tests.support.servers import AzureServer


def main(settings: Settings) -> None:
    compare(AzureServer(settings.folder), settings)
