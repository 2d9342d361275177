"""What the jobs here do alike, before and after their wait."""

import atexit
import gc
import http.client
import os
import urllib.parse

import torch
import torch.distributed as dist

atexit.register(gc.freeze)  # Or the exit takes a third of the CPU time.


def train():
    for _ in range(5):
        dist.all_reduce(torch.ones(64))


def ask_service(path, **query):
    link = http.client.HTTPConnection("127.0.0.1", int(os.environ["SERVICE_PORT"]))
    link.request("GET", path + "?" + urllib.parse.urlencode(query))
    answer = link.getresponse()
    assert answer.status == 200, answer.status
    text = answer.read().decode()
    link.close()
    return text
