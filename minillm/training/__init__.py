"""Training runs, built on core/train.py. Start reading at train.py, which calls everything else."""
