"""Generate from several prompts as one batch, with a seed."""

import truetile

engine = truetile.load("HuggingFaceTB/SmolLM2-135M-Instruct")
for completion in engine.generate(["Name a river.", "What is 2 + 2?"], max_tokens=16, temperature=0.7, seed=1):
    print(completion.text)
