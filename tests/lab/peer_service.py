"""A slow service on loopback, which is no part of the job that uses it."""

import contextlib
import socketserver
import threading
import time


@contextlib.contextmanager
def peer_service(seconds):
    """Give the port of a server that takes uploads at 1 MB/s, answers after a second, and serves a slow download."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            request = self.rfile.readline()
            if request == b"upload\n":
                while self.rfile.read(100_000):
                    time.sleep(0.1)
            elif request == b"answer\n":
                time.sleep(1)
                self.wfile.write(b"42")
            else:
                self.send_download()

        def send_download(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            for _ in range(seconds * 4):
                self.wfile.write(bytes(5000))
                time.sleep(0.25)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()
