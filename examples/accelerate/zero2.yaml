# accelerate launch --config_file zero2.yaml --num_processes N -m gold train ...
distributed_type: DEEPSPEED
mixed_precision: bf16
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto
