"""Run a transformers model on truetile's attention."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from truetile.integrations.transformers import register

register()
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="truetile", dtype="float32")
tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=8)
print(tokenizer.decode(tokens[0]))
