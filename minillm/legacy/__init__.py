"""Loading and resuming what earlier releases stored. No other folder depends on how an older format differs."""
