"""Rank 0 waits on an Event while a sidecar in its own session uploads the run; the others sit in a barrier.
After: wandb/wandb, wandb/sdk/lib/mailbox.py (MailboxHandle.wait)
"""

import os
import socket
import subprocess
import sys
import threading

import torch.distributed as dist
from common import train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])
PORT = int(os.environ["SERVICE_PORT"])


SIDECAR = """
import http.client, socket, sys, threading
port, seconds = int(sys.argv[1]), float(sys.argv[2])
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
peer = listener.accept()[0]
sent = threading.Event()

def upload():
    link = http.client.HTTPConnection("127.0.0.1", port)
    link.connect()
    link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32768)
    link.request("PUT", f"/sink?seconds={seconds}", bytes(int(seconds * 400_000)))
    link.getresponse().read()
    sent.set()

uploader = threading.Thread(target=upload, daemon=True)
for number, _ in enumerate(peer.makefile()):
    if number == 0:
        uploader.start()
    peer.sendall(b"done\\n" if sent.is_set() else b"busy\\n" if uploader.is_alive() else b"lost\\n")
"""


class Tracker:
    def __init__(self):
        self.child = subprocess.Popen(
            [sys.executable, "-c", SIDECAR, str(PORT), str(BUSY)], stdout=subprocess.PIPE, start_new_session=True
        )
        self.link = socket.create_connection(("127.0.0.1", int(self.child.stdout.readline())))
        self.over, self.last = threading.Event(), None
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self):
        for line in self.link.makefile():
            self.last = line
            if line != "busy\n":
                break
        self.over.set()

    def finish(self):
        self.link.sendall(b"finish\n")
        while not self.over.wait(1):
            self.link.sendall(b"status\n")
        assert self.last == "done\n", self.last
        self.link.shutdown(socket.SHUT_RDWR)
        self.child.wait()


def main():
    dist.init_process_group("gloo")
    train()
    tracker = Tracker() if RANK == 0 else None
    train()
    if tracker:
        tracker.finish()
    dist.barrier()
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
