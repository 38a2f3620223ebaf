# python examples/countdown/countdown.py countdown.jsonl
# gold train --config examples/countdown/config.yaml
model_name_or_path: meta-llama/Llama-3.2-1B-Instruct
teacher_model_name_or_path: Qwen/Qwen3-4B-Instruct-2507
dataset_name: countdown.jsonl
dataset_test_size: 64
output_dir: runs/countdown

reward_funcs: [examples/countdown/countdown.py:solves]
distillation_weight: 0.5
lmbda: 1
num_generations: 4
# The policy gradient is that of the student's own distribution.
temperature: 1
top_p: 1
max_completion_length: 512

learning_rate: 5.0e-6
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_train_epochs: 1
