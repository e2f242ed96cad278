"""Language models of one narrow layer, for tests that have PyTorch and transformers."""

import torch
import transformers


def tiny(family):
    """GPT-2 has Conv1D layers and a tied head; this Llama has neither."""
    torch.manual_seed(0)
    common = {"vocab_size": 128, "bos_token_id": 0, "eos_token_id": 1}
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=4, **common)
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **common)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def lightly_tuned(model, tokens, **options):
    """Six steps of LoRA at a learning rate of 2e-4."""
    import peft

    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], 2e-4)
    for _ in range(6):
        optimizer.zero_grad()
        tuned.eval()(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return tuned
