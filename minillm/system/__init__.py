"""The machine: its devices, its disk, the hub and the terminal."""
