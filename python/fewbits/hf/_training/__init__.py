"""The fast path of fine-tuning.

layers       decides at each call whether a decoder layer runs fused, and checks it against its own
halves       the two autograd nodes of a fused layer: before attention, and after it
projections  quantized products of one input, forward and backward
adapters     what LoRA adds to those
kernels      the norm, the rotation and the gate, forward and backward
loss         the language-model loss in chunks, without all the logits
"""
