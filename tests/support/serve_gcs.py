"""gcp-storage-emulator: `python serve_gcs.py PORT FOLDER`.

It ignores `ifGenerationMatch=0`, fails on an empty upload, and can neither cancel one nor move an object. Those are
added here.
"""

import http.server
import mmap
import sys
from http import HTTPStatus
from types import SimpleNamespace

from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects

upload, download = objects._media_upload, objects.download


def conditional_upload(request, response, storage):
    exists = request.query["name"][0] in storage.objects.get(request.params["bucket_name"], ())
    request._data = request.data or b""
    if exists and request.query.get("ifGenerationMatch") == ["0"]:
        response.status = HTTPStatus.PRECONDITION_FAILED
    else:
        upload(request, response, storage)


def mapped_download(request, response, storage):
    """It would read a whole object for each range, which would be all that a benchmark of large files measures."""

    def mapped(bucket, name):
        if not int(storage.get_file_obj(bucket, name)["size"]) or not request.get_header("range", None):
            return storage.get_file(bucket, name)
        with open(storage._store._disk_path(storage._object_path(bucket, name)), "rb") as file:
            return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    download(request, response, SimpleNamespace(get_file=mapped, get_file_obj=storage.get_file_obj))


def move(request, response, storage):
    """DCP needs it, and gcsfs would retry the emulator's refusal for half a minute."""
    request.params["dest_bucket_name"] = request.params["bucket_name"]
    objects.copy(request, response, storage)
    objects.delete(request, response, storage)


MOVE = r"^/storage/v1/b/(?P<bucket_name>[^/]+)/o/(?P<object_id>.+)/moveTo/o/(?P<dest_object_id>.+)$"
server.HANDLERS = ((MOVE, {"POST": move}), *server.HANDLERS)
for _, methods in server.HANDLERS:
    if methods.get("GET") is download:
        methods["GET"] = mapped_download
    if methods.get("POST") is objects.insert:
        methods["DELETE"] = lambda request, response, storage: setattr(response, "status", HTTPStatus.NO_CONTENT)
objects._media_upload = conditional_upload
http.server.HTTPServer.request_queue_size = 128  # it serves one at a time, and the others must not be turned away
server.Server("127.0.0.1", int(sys.argv[1]), in_memory=False, default_bucket="bucket", data_dir=sys.argv[2]).run()
