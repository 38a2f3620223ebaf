"""What FSDP and DeepSpeed need from gold: which set-ups run, a sharded head, and a sharded teacher."""
