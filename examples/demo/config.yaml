# What `make demo` runs: gold train --config examples/demo/config.yaml
model_name_or_path: EleutherAI/pythia-70m
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/demo/prompts.csv
output_dir: runs/demo
baseline: true
# Half of the 80 prompts judge the student, so that the verdict can be clear.
dataset_test_size: 40
# gold would take 225 steps, and twice the time.
max_steps: 100
