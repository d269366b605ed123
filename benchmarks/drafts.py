"""One stream with and without drafts, alternately, on text that repeats and on text that does not.

Usage: python benchmarks/drafts.py MODEL [--draft lookup] [--tokens 256] [--rounds 3]

A model with no tokenizer, such as random:qwen3-8b, is made to repeat by a logit bias.
"""

import argparse
import statistics
import time
from typing import Any

from truetile.engine.api import Engine
from truetile.engine.placement import Limits
from truetile.tools.named_models import load_named

PASSAGE = (
    "The river rose through the night, and by morning the lower fields were under water. The farmers had moved their "
    "sheep to the hill on the evening before, because the miller, who had kept a record of the rain for forty years, "
    "told them that it would. Nobody knew how he could be so sure. He said that it was only a matter of adding up.\n\n"
)


def timed(engine: Engine, prompt: str | list[int], options: dict[str, Any]) -> tuple[list[int], float]:
    """The tokens, and how many came each second after the first."""
    stamps = [(time.perf_counter(), delta) for delta in engine.stream([prompt], raw=True, ignore_eos=True, **options)]
    return stamps[-1][1].completion.token_ids, (len(stamps) - 1) / (stamps[-1][0] - stamps[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", default="lookup")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    sizes = {"max_batch": 1, "chunk_tokens": 256, "cache_tokens": 4096}
    drafting = load_named(given.model, draft=given.draft, **sizes)
    if given.draft == "head":  # which follows every step of its runner, and would slow the baseline
        plain = load_named(given.model, **sizes)
    else:
        plain = Engine(drafting._runner, drafting.tokenizer, Limits(**sizes))
    texts = {"repeats": (PASSAGE * 3 + PASSAGE[:32], {}), "does not repeat": (PASSAGE, {"temperature": 1.0})}
    if drafting.tokenizer is None:
        texts = {"repeats": ([1], {"logit_bias": {7: 100}}), "does not repeat": ([1], {"temperature": 1.0})}
    print(drafting.description)
    for name, (prompt, options) in texts.items():
        before, options = drafting.counters(), options | {"max_tokens": given.tokens}
        runs = [timed(engine, prompt, options) for _ in range(given.rounds) for engine in (plain, drafting)]
        if any(tokens != runs[0][0] for tokens, _ in runs):
            raise SystemExit(f"drafts changed the tokens of text that {name}")
        without, drafted = (statistics.median(speed for _, speed in runs[start::2]) for start in (0, 1))
        after = drafting.counters()
        print(
            f"text that {name}: {without:.1f} tokens/s, and {drafted:.1f} with drafts ({drafted / without:.2f}x); "
            f"{after.accepted_tokens - before.accepted_tokens} of {after.drafted_tokens - before.drafted_tokens} "
            f"drafts accepted, {(after.steps - before.steps) / given.rounds:.0f} steps for {given.tokens} tokens"
        )


if __name__ == "__main__":
    main()
