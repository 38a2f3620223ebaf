"""What `check_gpu.py` runs, each part in a process of its own."""
