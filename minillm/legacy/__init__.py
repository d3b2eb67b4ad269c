"""Loading and resuming what earlier releases stored. Their validation splits are in training/older_split.py."""
