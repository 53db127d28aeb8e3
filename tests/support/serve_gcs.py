"""gcp-storage-emulator: `python serve_gcs.py PORT FOLDER`.

It ignores `ifGenerationMatch=0`, fails on an empty upload, and cannot cancel one. Those are added here.
"""

import http.server
import sys
from http import HTTPStatus

from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import HANDLERS, Server

upload = objects._media_upload


def conditional_upload(request, response, storage):
    exists = request.query["name"][0] in storage.objects.get(request.params["bucket_name"], ())
    request._data = request.data or b""
    if exists and request.query.get("ifGenerationMatch") == ["0"]:
        response.status = HTTPStatus.PRECONDITION_FAILED
    else:
        upload(request, response, storage)


for _, methods in HANDLERS:
    if methods.get("POST") is objects.insert:
        methods["DELETE"] = lambda request, response, storage: setattr(response, "status", HTTPStatus.NO_CONTENT)
objects._media_upload = conditional_upload
http.server.HTTPServer.request_queue_size = 128  # it serves one at a time, and the others must not be turned away
Server("127.0.0.1", int(sys.argv[1]), in_memory=False, default_bucket="bucket", data_dir=sys.argv[2]).run()
