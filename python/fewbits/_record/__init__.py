"""Records what a forward does to tensors, and runs that record fast. It knows no model.

recorder    observes one real call, and lists its tensor operations
lengths     the one size that a record leaves free, and the range over which it holds
shapes      shows Python that size as a Length, and sees what it does with it
operators   what is known of each of PyTorch's operators
past        follows a KV cache through attention, however that was spelt
latent      likewise through latent attention, so that the cache is never expanded
inputs      likewise what is computed from an input that grows, such as the mask
bias        likewise a bias by position, such as T5's
operations  calls that are recorded whole: recurrent layers, and sorting rows by expert
collectives those between processes, for tensor and expert parallelism
tracer      which Python ran, and whether any of it has effects
snapshot    all that the call could read from Python, to tell when a record is stale
likeness    a module and its arguments as a key, so that those that are alike share a record
graph       the record: buffers, views of them, and nodes
pointwise   elementwise operations and reductions, in a form that views can be pushed through
lowering    turns each of PyTorch's operators into those
repeats     drops index arithmetic that each layer does again
patterns    runs of those that have a kernel: norms, RoPE, gates of a recurrence, LoRA
routing     likewise, the router of a mixture of experts
calls       gives each other node its launch, or leaves it to PyTorch
masked      attention to a cache of fixed size, under any mask
fuse        what remains between two calls, as programs for the interpreter
schedule    puts launches in order, joins siblings, and shares memory out
sources     joins the norm or gate that makes x to a product of one row, or one that rounds x
sequence    makes a step for a batch serve consecutive tokens of one sequence
launches    the kinds of launch
replay      binds a schedule to memory and runs it, on a GPU as a CUDA graph
pieces      likewise one that crosses devices or processes

For training:

joint       records a forward and its backward, in stages between the calls that autograd keeps
norms       gives an RMSNorm a backward pass that is one program
derivatives restates the backward pass of other operators, so that it fuses
rewriting   drops repeated casts, and recomputes in place of saving
low_rank    makes LoRA's casts, scales, dropout and sums part of its products
thin        runs those by a GPU's kernels, or adds an adapter to its weight as that is decoded
plans       schedules each stage, once for all the layers that record alike
relocatable runs a schedule on tensors that are new in each call
batches     runs its consecutive native calls together, at the least cost to the host
chain       replays the stages as autograd nodes
checkpoints replays them as one node, which computes them again for its backward
"""
