"""S3, on SeaweedFS."""

from bench.buckets import compare
from bench.measure import Settings
from tests.support.s3_server import S3Server


def main(settings: Settings) -> None:
    compare(S3Server(settings.folder), settings)
