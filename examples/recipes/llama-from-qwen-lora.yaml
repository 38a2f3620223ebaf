# gold train --config examples/recipes/llama-from-qwen-lora.yaml --dataset_name YOUR_DATA
# A starting point for one 24 GB GPU. It has been run with tiny models only, not at this size.
model_name_or_path: meta-llama/Llama-3.2-1B-Instruct
teacher_model_name_or_path: Qwen/Qwen2.5-3B-Instruct
output_dir: runs/llama-from-qwen-lora
dtype: bfloat16
use_peft: true
