"""Tiny random models in real Hugging Face folders, so that no test needs the network."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lit_difrl.policy import Drafter, PolicyConfig, load_policy, save_policy

END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258
TOKENS = 259
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Between them: spare embedding rows and none, a tied head and an untied one, pad = EOS and not.
FAMILIES = {
    "qwen3": {"vocab_size": 264, "tie_word_embeddings": True, "head_dim": 16},
    "qwen2": {"vocab_size": 264, "tie_word_embeddings": False},
    "llama": {"vocab_size": TOKENS, "tie_word_embeddings": False, "pad_token_id": TURN_END},
}


def tiny_tokenizer():
    """One token a byte, then <|endoftext|>, <|im_start|> and <|im_end|>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


def tiny_model(folder, family="qwen3", seed=0, **config):
    """Write a two-layer autoregressive model. `config` overrides fields of its config.json."""
    settings = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.2,  # large enough that the output depends on the context
        "bos_token_id": None,
        "eos_token_id": [END_OF_TEXT, TURN_END],
        "pad_token_id": END_OF_TEXT,
        **FAMILIES[family],
        **config,
    }
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(settings["pad_token_id"])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    model.lm_head.weight.data[TOKENS:] = 0  # as in a real model, a spare row is never the likeliest
    for part in (tokenizer, model.config, model.generation_config):
        part.save_pretrained(folder)
    # The model's own save_pretrained would spend seconds importing DeepSpeed.
    weights = {name: parameter.data for name, parameter in model.named_parameters()}
    save_file(weights, Path(folder) / "model.safetensors", metadata={"format": "pt"})
    return Path(folder)


def tiny_drafter(folder, source, spread=0.1, **settings):
    """Write a drafter with random weights for the model in `source`. `settings` are `Drafter`'s."""
    policy = load_policy(PolicyConfig(str(source), drafter=Drafter(**{"rank": 4, **settings})))
    generator = torch.Generator().manual_seed(0)
    for weight in policy.drafter.parameters().values():
        random = spread * torch.randn(weight.shape, generator=generator)
        weight.data = random.bfloat16().float()  # as the CPU's kernels round them
    save_policy(policy, folder)
    return Path(folder)
