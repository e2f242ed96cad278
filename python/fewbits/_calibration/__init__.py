"""Fitting quantized weights to a model's work on sample text, for the command and for fewbits.hf.

samples      the token ids, and running a model on them
lockstep     runs all the samples at once, a layer at a time
fitting      quantizes each weight as the text reaches it
gptq         error feedback, from the Hessian of a layer's inputs
sensitivity  what an error in each weight costs, for choosing its format
"""
