# What `make demo` runs: gold train --config examples/demo/config.yaml
model_name_or_path: EleutherAI/pythia-70m
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/demo/notes.csv
output_dir: runs/demo

# Rows that the student never trains on, for the table at the end.
dataset_test_size: 32
scorers: [contains, token_f1]

# No step trains on the student's own samples. The teacher scores the file's answers.
lmbda: 0
# This teacher tends to add remarks, so the file's own words count too.
uld_crossentropy_weight: 1
max_completion_length: 20

learning_rate: 5.0e-5
per_device_train_batch_size: 8
per_device_eval_batch_size: 32
num_train_epochs: 1
gradient_checkpointing: false
save_strategy: "no"
