"""The suite `safe` at a fifth of its lengths and with one seed, which takes under five minutes."""

from benchmarks.harness import Options, Results
from benchmarks.quality import safe


def run(results: Results, options: Options) -> str:
    return safe.run(results, options, share=0.2)
