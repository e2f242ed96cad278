"""The fast path of `generate`: the model's own forward is recorded once, and then replayed.

loop         greedy search and sampling, in place of transformers' loop
chooser      picks tokens and decides when to stop, as transformers does
sampling     draws them
session      one call's way through the records: when to replay, to record, or to step aside
speculation  gives the loop the logits of a draft's tokens
drafters     where drafts come from: the text so far, an assistant, or transformers
verifier     a step of several tokens, which checks a draft
beams        transformers' beam search, on a session
direct       one token through the forward, for a user's own loop
run          a step at work on one call's cache
records      one model's records, and how one is made from a call
any_length   finds or makes a record for any number of tokens
batching     that of transformers' continuous batching
managers     how that is set up
pages        attention on its paged cache
unpaged      `generate_batch` for a model that has none
prompt       the record of reading a prompt, for any number of tokens
step         the record of one decode step, and its buffers
fixed        the record of a step on a cache of fixed size, where `step` has none
fixed_run    that step at work on one call's cache
fixed_cache  the static cache that it runs on
doors        where fewbits' own calls enter a forward while it is recorded
recurrent    those of them that are for recurrent layers
report       what `explain` says of all this
int8_cache   the cache whose keys and values are codes
kv_cache     lends a step the contents of transformers' cache, and gives the new ones back
cross        likewise the cache and the mask of an encoder's positions
"""
