"""The benchmark of `gold train` with no settings, against fine-tuning with a swept rate."""
