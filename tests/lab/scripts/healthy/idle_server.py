"""Rank 0 is an idle HTTP server listening for its next request; the others wait in a broadcast for a command.
After: NVIDIA/Megatron-LM, tools/run_text_generation_server.py

The service plays the customer.
"""

import http.client
import http.server
import os

import torch
import torch.distributed as dist
from common import ask_service, train

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])


class Endpoint(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        dist.broadcast(torch.ones(1), src=0)  # from the request's own thread
        self.send_response(204)
        self.end_headers()
        self.server.shutdown()

    def log_message(self, *args):
        pass


def serve_one():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.daemon_threads = False
        ask_service("/customer", seconds=BUSY, port=server.server_port)
        server.serve_forever()


def main():
    dist.init_process_group("gloo")
    train()
    if RANK == 0:
        serve_one()
    else:
        dist.broadcast(torch.zeros(1), src=0)
    train()
    if RANK == 0:
        print("TRAINED", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
