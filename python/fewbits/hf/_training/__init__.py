"""The fast path of fine-tuning.

layers       decides at each call how a decoder layer trains, and recomputes it in the same way
recorded     finds or makes the record that serves a call
recording    how a layer's record is made, and how it is called
arguments    what of a layer's arguments a record depends on, and stand-ins for them
mixing       sorting rows by expert and summing them again, with their gradients
provenance   whether a function that is stood in for is still transformers' own
tiles        the MLP of a long sequence, a part at a time
parking      large checkpoints, in host memory
flash        bands and sinks by PyTorch's fused attention, and soft caps in few passes
bands        a mask with a window, padding or packing, as sequences
attention    long sequences by blocks of queries, through the model's own function
masks        their masks, which are made a block at a time
recurrent    puts the next three in place of transformers' reference functions, packing included
delta_rule   the gated delta rule, with a backward pass that is linear in the length
state_space  Mamba-2's scan, by the same kernels
convolution  the short convolution before either
head         in a call with labels, has the head return lazy logits
lazy         logits that are computed only if someone reads them
formulas     how to compute any of their rows
loss         their cross-entropy, in chunks
"""
