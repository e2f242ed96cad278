"""The fast path of `generate`: transformers reads the prompt, and a replayed step decodes.

loop       chooses tokens and decides when to stop, in place of transformers' loop
decoder    one model's steps: which kind it gets, and whether they are still valid
survey     one walk over a model: what rules the fast path out, and what a step depends on
step       a decode step on fixed buffers, and its CUDA graph
fused      the step of the families that we know, from our kernels alone
replayed   the step of any other: the model's own forward, with our attention
checks     holds either kind to the model's own results
program    native calls on tensors, recorded once and run many times
kv_cache   lends a step the contents of transformers' cache, and gives the new ones back
"""
