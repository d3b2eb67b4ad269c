"""A complete GPT: the model, training, evaluation and decoding. This folder imports nothing else from minillm.

It works on token ids, and needs only JAX, Flax, optax, NumPy, jaxtyping and safetensors. You can copy it into your own
project under any name. examples/train_by_hand.py uses it to train, score and sample a model.

Read the files in this order:

    config.py       the hyperparameters of the model and of training
    gpt.py          the forward pass: GPT, Block, Attention and MLP
    layers.py       linear layers, embeddings, normalization and dropout
    positions.py    sinusoidal and rotary (RoPE) positional encodings
    kernels.py      matmul and the other operations that have faster, hardware-specific versions
    parameters.py   a model's parameters as a flat dictionary, and exact parameter counts
    loss.py         cross-entropy
    train.py        the training loop, the training step and the learning rate schedule
    optimizer.py    AdamW and Muon
    perplexity.py   evaluation with a sliding window
    checkpoint.py   saving and loading weights
    penalties.py    the repetition penalty and n-gram blocking
    sampling.py     choosing the next token: greedy, temperature, top-k, top-p and min-p
    kv_cache.py     the cache of keys and values that makes decoding fast
    decode.py       the compiled decoding loop
    beam.py         beam search
    future.py       optional: the future encoder, which reads the hidden states of every layer
    heads.py        optional: extra heads for multi-token prediction
    errors.py       the exceptions
"""
