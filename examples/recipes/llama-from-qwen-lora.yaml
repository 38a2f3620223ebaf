# gold train --config examples/recipes/llama-from-qwen-lora.yaml --dataset_name YOUR_DATA
# A starting point for one 24 GB GPU. It has been run with tiny models only, not at this size.
model_name_or_path: meta-llama/Llama-3.2-1B-Instruct
teacher_model_name_or_path: Qwen/Qwen2.5-3B-Instruct
output_dir: runs/llama-from-qwen-lora
dtype: bfloat16

use_peft: true
lora_r: 32
lora_target_modules: all-linear

lmbda: 0.25
max_completion_length: 256

learning_rate: 2.0e-4
warmup_steps: 20
num_train_epochs: 1
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
save_steps: 100
save_total_limit: 2
