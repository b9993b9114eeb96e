"""Classical learners, batched over prompts. Tensors in, tensors out."""
