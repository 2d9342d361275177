"""A slow HTTP service on loopback, which is no part of the healthy jobs that wait for it.

Every path takes ?seconds=N.
  POST /compute   says nothing for N seconds, then answers
  GET  /blob      streams a file for N seconds, in 20 pieces a second (&piece=BYTES)
  PUT  /sink      takes N seconds to read the upload
  GET  /terminal  names a pseudo-terminal, and types a line on it after N seconds
  GET  /customer  after N seconds, calls the job's own server on 127.0.0.1 (&port=)
  GET  /rollouts  after N seconds, puts rollouts.bin in the job's folder (&folder=)
"""

import contextlib
import http.client
import http.server
import os
import pathlib
import threading
import time
import urllib.parse


class Handler(http.server.BaseHTTPRequestHandler):
    def dispatch(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        action = getattr(self, "play_" + url.path.strip("/"), None)
        if action is None:
            self.send_error(404)
            return
        with contextlib.suppress(ConnectionError, FileNotFoundError):  # The job has gone.
            action(float(query.pop("seconds", 0)), **query)

    do_GET = do_POST = do_PUT = dispatch

    def begin(self, length):
        self.send_response(200)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def answer(self, body=b"ok"):
        self.begin(len(body))
        self.wfile.write(body)

    def play_compute(self, seconds):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(seconds)
        self.answer(b'{"result": [4, 8, 15]}')

    def play_blob(self, seconds, piece=16384):
        pieces, start = max(1, int(seconds * 20)), time.monotonic()
        self.begin(pieces * int(piece))
        for sent in range(1, pieces + 1):
            time.sleep(max(0, start + seconds * sent / pieces - time.monotonic()))
            self.wfile.write(bytes(int(piece)))

    def play_sink(self, seconds):
        total, got, start = int(self.headers["Content-Length"]), 0, time.monotonic()
        while got < total:
            piece = self.rfile.read(min(16384, total - got))
            if not piece:
                return
            got += len(piece)
            time.sleep(max(0, start + seconds * got / total - time.monotonic()))
        self.answer()

    def play_terminal(self, seconds):
        keyboard, terminal = os.openpty()
        try:
            self.answer(os.ttyname(terminal).encode())
            time.sleep(seconds)
            os.write(keyboard, b"carry on\n")
            time.sleep(60)  # time for the line to be read
        finally:
            os.close(keyboard)
            os.close(terminal)

    def play_customer(self, seconds, port):
        self.answer()
        time.sleep(seconds)
        link = http.client.HTTPConnection("127.0.0.1", int(port), timeout=60)
        link.request("GET", "/generate")
        link.getresponse().read()
        link.close()

    def play_rollouts(self, seconds, folder):
        self.answer()
        time.sleep(seconds)
        part = pathlib.Path(folder, "rollouts.part")
        part.write_bytes(os.urandom(4096))
        part.rename(part.with_suffix(".bin"))

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def slow_service():
    """Serve from a thread, and give the port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
