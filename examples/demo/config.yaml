# What `make demo` runs: gold train --config examples/demo/config.yaml
model_name_or_path: EleutherAI/pythia-70m
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/demo/notes.csv
output_dir: runs/demo
