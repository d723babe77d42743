"""Importing this loads what every arm needs, so that processes forked from here start at once."""

from benchmarks.peers import import_peer

for name in ("benchmarks.fine_tuning.runs", "peft", "transformers.models.auto.tokenization_auto"):
    import_peer(name)
import_peer("transformers").logging.set_verbosity_error()
import_peer("transformers").logging.disable_progress_bar()
