# What `make demo` runs: gold train --config examples/demo/config.yaml
model_name_or_path: EleutherAI/pythia-70m
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/demo/data
output_dir: runs/demo

beta: 0.0
uld_crossentropy_weight: 0.5
lmbda: 0.25
max_completion_length: 48

learning_rate: 1.0e-4
warmup_steps: 5
per_device_train_batch_size: 8
max_steps: 80
save_strategy: "no"
do_eval: true
