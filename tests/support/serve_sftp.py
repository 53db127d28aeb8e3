"""Serves one folder, and nothing else, over SFTP: `python serve_sftp.py PORT FOLDER PASSWORD`."""

import asyncio
import sys
from functools import partial

import asyncssh

PORT, FOLDER, PASSWORD = sys.argv[1:]


class Login(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == ("me", PASSWORD)


async def serve():
    keys, files = [asyncssh.generate_private_key("ssh-ed25519")], partial(asyncssh.SFTPServer, chroot=FOLDER.encode())
    server = await asyncssh.create_server(Login, "127.0.0.1", int(PORT), server_host_keys=keys, sftp_factory=files)
    await server.wait_closed()


asyncio.run(serve())
