"""A real S3 server, SeaweedFS, on loopback, behind a relay that can cut or stall a request in its middle."""

import json
import re
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from pyarrow import fs

from tests.cluster.live.control_plane import TOOLS, daemon, eventually
from tests.support.processes import free_port

KEY, SECRET = "made-up-key", "made-up-secret-0123456789"


class Relay(socketserver.ThreadingTCPServer):
    """A request whose first line matches `cutting` is dropped in its body, and one that matches `stalling` hangs."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.requests, self.hit = port, [], threading.Event()
        self.cutting = self.stalling = None


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client, doomed = self.server, self.request, None
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.port)) as server:
            while True:
                for side in select.select([client, server], [], [])[0]:
                    if not (data := side.recv(2**16)):
                        return
                    if side is client and (line := re.match(rb"[A-Z]+ /\S* HTTP/1.1", data)):
                        relay.requests.append(request := line[0].decode())
                        doomed = next(
                            (it for it in (relay.cutting, relay.stalling) if it and re.search(it, request)), None
                        )
                    if side is client and doomed and (len(data) > 2**12 or not request.startswith("PUT")):
                        server.sendall(data[: len(data) // 2] if request.startswith("PUT") else b"")
                        relay.hit.set()
                        while relay.stalling == doomed and client.recv(2**16):
                            pass
                        return
                    (server if side is client else client).sendall(data)


class Store:
    def __init__(self, port, relay):
        self.relay, self.endpoint = relay, f"http://127.0.0.1:{relay.server_address[1]}"
        credentials = {"access_key": KEY, "secret_key": SECRET, "region": "us-east-1"}
        self.files = fs.S3FileSystem(
            endpoint_override=f"http://127.0.0.1:{port}", allow_bucket_creation=True, **credentials
        )
        self.environment = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
        self.environment |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}

    def put(self, path, content):
        with self.files.open_output_stream(path, compression=None) as file:
            file.write(content)
        return True

    def get(self, path):
        with self.files.open_input_file(path) as file:
            return file.read()

    def names(self, folder):
        found = self.files.get_file_info(fs.FileSelector(folder, recursive=True, allow_not_found=True))
        return sorted(item.path.removeprefix(f"{folder}/") for item in found if item.is_file)


@contextmanager
def serving(folder):
    """Yields a store with the bucket `team`."""
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    flags += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=20"]
    flags += ["-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    with daemon(folder, TOOLS / "weed", "server", *flags), Relay(ports["s3.port"]) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        store = Store(ports["s3.port"], relay)

        def is_ready():
            with suppress(OSError):
                store.files.create_dir("team")
                return store.put("team/ready", b"yes")

        eventually(is_ready)
        yield store
        relay.shutdown()
