"""Models on disk, in our format and in Hugging Face's."""
