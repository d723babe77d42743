"""Importing this imports what the text workloads need."""

from benchmarks.peers import import_peer

import_peer("peft")
for _name in ("gpt2", "bert", "llama"):
    import_peer(f"transformers.models.{_name}.modeling_{_name}")
