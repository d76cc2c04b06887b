"""Llama-family checkpoints and their forward pass over paged KV.

    model = load_model(folder)                                   # model.decoder
    kv = model.allocate_kv(model.pages_that_fit(16), 16)         # model.kv
    batch = Batch([Extent(prompt, start=0, pages=[0, 1])])      # model.batch
    tokens = model.kernels.sample(model.forward(batch, kv), [Draw()])

This file and `batch` import no torch.
"""
