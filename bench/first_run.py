"""What a new user waits for. Each function is the whole work of a fresh process, and its result is printed as JSON."""

import json
import sys
import time

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXTS = (
    "The capital of France is",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "def fibonacci(n):",
    "Water boils at a lower temperature on a mountain because",
)


def load(contender, **options):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(NAME, **options)
    if contender == "cgbackend":
        import cgbackend

        cgbackend.enable(model)
    return model, tokenizer


def counted(contender):
    if contender != "cgbackend":
        return {}
    import cgbackend

    now = cgbackend.stats()
    return {"full": now.steps["FULL"], "traces": now.traces, "preparing": now.preparing_seconds}


def readme(contender):
    model, tokenizer = load(contender)
    tokens = model.generate(**tokenizer(TEXTS[0], return_tensors="pt"), min_new_tokens=200, max_new_tokens=200)
    return {"tokens": tokens.tolist()} | counted(contender)


def seven_kinds(contender):
    import torch
    from transformers import DynamicCache

    model, tokenizer = load(contender)
    one, calls = tokenizer(TEXTS[0], return_tensors="pt"), {}

    def generate(inputs, new_tokens=64, **settings):
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "pad_token_id": tokenizer.pad_token_id}
        return model.generate(**inputs, **lengths, **settings)

    def chat():
        cache = DynamicCache(config=model.config)
        history = torch.cat([generate(one, 32, past_key_values=cache), one["input_ids"]], dim=1)
        generate({"input_ids": history, "attention_mask": torch.ones_like(history)}, 32, past_key_values=cache)

    kinds = {
        "greedy": lambda: generate(one),
        "sampled": lambda: generate(one, do_sample=True),
        "a logits processor": lambda: generate(one, logits_processor=[lambda ids, scores: scores / 2]),
        "a batch": lambda: generate(tokenizer([TEXTS[0]] * 8, return_tensors="pt")),
        "a padded batch": lambda: generate(tokenizer(list(TEXTS), padding=True, return_tensors="pt")),
        "a chat": chat,
        "beams": lambda: generate(one, num_beams=4),
    }
    for kind, call in kinds.items():
        start = time.perf_counter()
        call()
        calls[kind] = {"seconds": time.perf_counter() - start} | counted(contender)
    return calls


def first_call(layers):
    """On a small Llama, so that the time is that of preparing."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import cgbackend

    sizes = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=int(layers), num_key_value_heads=2, **sizes)).eval()
    settings = {"inputs": torch.randint(3, 1024, (1, 8)), "min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}
    expected = model.generate(**settings)
    cgbackend.enable(model, compiler="eager")
    start = time.perf_counter()
    assert torch.equal(model.generate(**settings), expected)
    return {"seconds": time.perf_counter() - start} | counted("cgbackend")


def grpo(contender, settings):
    """Ten steps with TRL's defaults, but for `settings`, which is JSON. `counts` has ours after each step."""
    import tempfile

    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    model, tokenizer = load(contender, dtype="float32")  # as TRL loads a model that is given by name
    counts = []

    class Counting(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(counted(contender))

    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(folder, max_steps=10, use_cpu=True, report_to="none", **json.loads(settings))
        trainer = GRPOTrainer(
            model=model,
            reward_funcs=lambda completions, **_: [float(len(set(text))) for text in completions],
            args=arguments,
            train_dataset=Dataset.from_dict({"prompt": list(TEXTS) * 3}),
            processing_class=tokenizer,
            callbacks=[Counting()],
        )
        start = time.perf_counter()
        trainer.train()
        return {"seconds": time.perf_counter() - start, "counts": counts}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
