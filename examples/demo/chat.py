"""Loads a saved student with transformers alone and lets it answer."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

folder = sys.argv[1]
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
for question in ["What is a lake? Answer in one sentence.", "Give one short fact about a horse."]:
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=48)[0, prompt["input_ids"].shape[1] :]
    print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
