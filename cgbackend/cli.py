"""The `cgbackend` command: `demo` and `serve`."""

import argparse
import importlib.util
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

import cgbackend
from cgbackend import releases
from cgbackend.config import COMPILERS

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="cgbackend")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser("serve", help="answer OpenAI's API with a model", add_help=False, allow_abbrev=False)
    serve.add_argument("--compilation-config")
    about = "generate text with a transformers model, eagerly and then replayed"
    formatter = argparse.ArgumentDefaultsHelpFormatter
    demo = commands.add_parser("demo", help=about, description=about, formatter_class=formatter)
    add = demo.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", type=str.strip, help="a hub name or a folder")
    add("--prompt", default="Explain in three sentences why the sky is blue.", help="the text to answer or continue")
    add("--max-new-tokens", default=64, type=int, help="the most tokens to generate")
    add(
        "--device",
        default="cuda" if torch.cuda.is_available() else "cpu",
        type=str.lower,
        choices=("cpu", "cuda"),
        help=" ",
    )
    add("--dtype", default="float32", type=str.lower, choices=DTYPES, help="half precision may round to other tokens")
    add("--compiler", default="inductor", type=str.lower, choices=COMPILERS, help="eager needs no C++ compiler")
    add("--compare", action="store_true", help="print a table that also has reduce-overhead and the first calls")
    add("--explain", action="store_true", help="print cgbackend.explain() at the end")
    args, others = parser.parse_known_args(argv)
    if args.command == "serve":
        _run_server(serve, args.compilation_config, others)
    else:
        _run_demo(demo, parser.parse_args(argv))


def _run_server(parser: argparse.ArgumentParser, options: str | None, arguments: list[str]) -> None:
    """`arguments` are those of `transformers serve`."""
    try:
        config = cgbackend.Config.from_options(options)
    except ValueError as error:
        parser.error(f"--compilation-config: {error}")
    needed = ("transformers", "accelerate", "fastapi", "openai", "uvicorn")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        parser.error(f"the server needs {', '.join(missing)}: pip install 'cgbackend[serve]'")
    if not releases.is_at_least("transformers", releases.OLDEST_FOR_BATCHING):
        parser.error(f"the server needs transformers {releases.OLDEST_FOR_BATCHING} or later. Upgrade it")
    with releases.requiring("transformers"):
        from cgbackend.integrations.transformers.serving.command import serve
    serve(config, arguments)


def _run_demo(demo: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.max_new_tokens < 1 or not args.prompt:
        demo.error("--prompt must not be empty, and --max-new-tokens must be at least 1")
    if args.compare and args.max_new_tokens < 3:
        demo.error("--compare times decode steps, so --max-new-tokens must be at least 3")
    if args.device == "cuda" and not torch.cuda.is_available():
        demo.error("--device cuda was given, but torch sees no GPU")
    try:
        model, tokenizer = _load(args.model, DTYPES[args.dtype], args.device)
    except ImportError as error:
        demo.error(f"{error}. The demo needs transformers: pip install 'cgbackend[transformers]'")
    except (OSError, ValueError) as error:
        demo.error(f"cannot load --model {args.model!r} as a folder or as a hub name: {error}")
    inputs = _encode(tokenizer, args.prompt).to(args.device)
    length, limit = inputs.input_ids.shape[1], getattr(model.config, "max_position_embeddings", None)
    if limit is not None and length + args.max_new_tokens > limit:
        demo.error(
            f"the prompt's {length} tokens and --max-new-tokens {args.max_new_tokens} pass the model's limit of {limit}"
        )
    (_compare if args.compare else _demo)(model, tokenizer, inputs, args)
    if args.explain:
        cgbackend.explain()


def _load(name: str, dtype: torch.dtype, device: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.to(device).eval(), AutoTokenizer.from_pretrained(name)


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")


def _demo(model: Any, tokenizer: Any, inputs: Any, args: argparse.Namespace) -> None:
    def generate(max_new_tokens: int = args.max_new_tokens) -> tuple[list[int], float]:
        start = time.perf_counter()
        ids = model.generate(
            **inputs, max_new_tokens=max_new_tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        tokens = ids[0, inputs.input_ids.shape[1] :].tolist()
        return tokens, len(tokens) / (time.perf_counter() - start)

    print("Generating with eager PyTorch.", file=sys.stderr)
    generate(2)
    eager_tokens, eager_speed = generate()
    print(
        "Waiting for the compiler, to time its final code. That takes about a minute, and seconds the next time.",
        file=sys.stderr,
    )
    cgbackend.enable(model, compiler=args.compiler)
    with cgbackend.warming_up():
        generate()
    generate()
    before = Counter(cgbackend.stats().steps)
    tokens, speed = generate()
    steps = Counter(cgbackend.stats().steps) - before

    print(f"\n{tokenizer.decode(tokens, skip_special_tokens=True)}\n")
    verdict = "the same as" if tokens == eager_tokens else "NOT the same as"
    print(f"{len(tokens)} tokens on {args.device} in {args.dtype}, {verdict} eager's")
    print(f"eager      {eager_speed:7.1f} tokens/s")
    print(f"cgbackend  {speed:7.1f} tokens/s ({speed / eager_speed:.2f}x)")
    print("steps      " + ", ".join(f"{steps[mode]} {mode}" for mode in ("FULL", "PIECEWISE", "NONE")))


def _compare(model: Any, tokenizer: Any, inputs: Any, args: argparse.Namespace) -> None:
    import transformers

    from cgbackend.integrations.transformers.comparison import as_text, compare

    print("Compiling twice, for cgbackend and for reduce-overhead. That takes a few minutes.", file=sys.stderr)
    where = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    print(f"{args.model} in {args.dtype} on {where}, {inputs.input_ids.shape[1]} tokens in, {args.max_new_tokens} out")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n\n| Measure | Value |\n|---|---|")
    for label, value in compare(model, inputs.input_ids, args.max_new_tokens, compiler=args.compiler):
        print(f"| {label} | {as_text(value)} |", flush=True)


if __name__ == "__main__":
    main()
