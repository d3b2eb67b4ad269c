"""Converting text to token ids and back."""
