"""The network. It knows nothing of files, tokenizers, optimizers or meshes."""
