"""Access to the system: devices, files, the Hugging Face hub and the terminal."""
