"""Small transformers models with random weights, saved as their publishers would save them."""

import string

VOCABULARY = 128
TEXT = " ".join(f"{a}{b}, then {b}{a}." for a in "etaoinshr" for b in string.ascii_lowercase)

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = _SIZES | {"intermediate_size": 128, "num_key_value_heads": 2}
_MOE = _DECODER | {"num_experts_per_tok": 2}
KINDS = {
    "llama": ("AutoModelForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("AutoModelForCausalLM", {"n_embd": 64, "n_layer": 2, "n_head": 2}),
    "bert": ("AutoModelForMaskedLM", _SIZES | {"intermediate_size": 128}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4},
    ),
    "qwen3_moe": (
        "AutoModelForCausalLM",
        _MOE | {"num_experts": 16, "moe_intermediate_size": 128, "head_dim": 32},
    ),
    "qwen2_moe": (
        "AutoModelForCausalLM",
        _MOE
        | {"num_experts": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    ),
    "mixtral": ("AutoModelForCausalLM", _MOE | {"num_local_experts": 8}),
    "nomic_bert": ("AutoModelForMaskedLM", _SIZES | {"intermediate_size": 128}),
    "gpt_oss": ("AutoModelForCausalLM", _MOE | {"num_local_experts": 8, "head_dim": 32}),
}


def model_class(kind):
    import transformers

    return getattr(transformers, KINDS[kind][0])


def save(kind, folder, changes=(), **options):
    """Returns the model. Its tokenizer has a token for each ASCII character."""
    import torch
    import transformers

    torch.manual_seed(0)
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **ids, **KINDS[kind][1] | dict(changes))
    model = model_class(kind).from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return model


def save_tokenizer(folder, size=VOCABULARY):
    import tokenizers
    import transformers

    letters = tokenizers.models.BPE({chr(code): code for code in range(size)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.save_pretrained(folder)


def token_ids(device="cpu"):
    import torch

    return torch.tensor(list(TEXT[1000:1048].encode()), device=device).view(2, 24)


def logits(model):
    import torch

    ids = token_ids(model.device)
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(ids, **extra).logits.float().cpu()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())
