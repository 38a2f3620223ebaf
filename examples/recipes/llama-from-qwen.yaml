# gold train --config examples/recipes/llama-from-qwen.yaml --dataset_name YOUR_DATA
# A starting point for one 80 GB GPU. It has been run with tiny models only, not at this size.
model_name_or_path: meta-llama/Llama-3.2-1B-Instruct
teacher_model_name_or_path: Qwen/Qwen2.5-7B-Instruct
output_dir: runs/llama-from-qwen

lmbda: 0.25
max_completion_length: 512
max_length: 2048

learning_rate: 1.0e-5
warmup_steps: 20
num_train_epochs: 1
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
save_steps: 100
save_total_limit: 2
