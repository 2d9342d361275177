"""`make accuracy`: scores `explain` on whole logs from public repositories, which `logs.jsonl` lists."""
