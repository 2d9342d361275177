"""Rank 0 is an idle HTTP server listening for its next request; the others wait in a broadcast for a command.
After: NVIDIA/Megatron-LM, tools/run_text_generation_server.py

The service plays the customer.
"""

import http.client
import http.server
import os
import urllib.parse

import torch
import torch.distributed as dist

BUSY = float(os.environ.get("BUSY_SECONDS", 20))
RANK = int(os.environ["RANK"])
PORT = int(os.environ["SERVICE_PORT"])


def train():
    for _ in range(5):
        dist.all_reduce(torch.ones(64))


def ask_service(path, **query):
    link = http.client.HTTPConnection("127.0.0.1", PORT)
    link.request("GET", path + "?" + urllib.parse.urlencode(query))
    answer = link.getresponse()
    assert answer.status == 200, answer.status
    text = answer.read().decode()
    link.close()
    return text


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
