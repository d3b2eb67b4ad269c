"""Import from Hugging Face, and export to transformers and llama.cpp."""
