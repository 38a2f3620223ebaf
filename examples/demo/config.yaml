# What `make demo` runs: gold train --config examples/demo/config.yaml
model_name_or_path: EleutherAI/pythia-70m
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/demo/data
output_dir: runs/demo

# One step in four trains on the student's own samples, and the rest on the file's answers.
lmbda: 0.25
max_completion_length: 48

learning_rate: 2.0e-5
per_device_train_batch_size: 8
max_steps: 72
logging_steps: 18
save_strategy: "no"
