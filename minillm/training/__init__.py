"""Training runs, on top of core/train.py. Start with train.py, which calls everything else."""
