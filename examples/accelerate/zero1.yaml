# accelerate launch --config_file zero1.yaml --num_processes N -m gold train ...
distributed_type: DEEPSPEED
mixed_precision: bf16
deepspeed_config:
  zero_stage: 1
  gradient_accumulation_steps: auto
  gradient_clipping: auto
