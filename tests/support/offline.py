"""Keeps the clouds' libraries from looking for credentials, reporting usage, or reaching the real services."""

import os
import sys

_NOWHERE = "http://127.0.0.1:1"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": _NOWHERE,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={_NOWHERE}/dummy",
    "FSSPEC_GCS": '{"token": "anon"}',
    "FSSPEC_SFTP": '{"allow_agent": false, "look_for_keys": false}',
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which asks Google what kind each bucket is
    "GCSFS_NO_TELEMETRY": "1",  # which asks the metadata address what kind this machine is
    "NO_GCE_CHECK": "true",
    "STORAGE_EMULATOR_HOST": _NOWHERE,
}


def go_offline():
    os.environ.update(ENVIRONMENT)
    if config := sys.modules.get("fsspec.config"):  # it reads the environment when it is imported
        config.set_conf_env(config.conf)
