"""Loading and resuming what earlier releases stored: their checkpoint headers, validation splits and batches."""
