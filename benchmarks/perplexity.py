"""A pretrained model's perplexity on real text, with attention in bf16 and under each `quantize`.

The rest of the model runs in fp32, which a CPU is fast at.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import magi


def attend(_: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, __: object, **options: Any) -> tuple[Tensor, None]:
    """transformers puts the heads before the tokens, and hands on the keywords of the model's call."""
    q, k, v = (x.transpose(1, 2).bfloat16() for x in (q, k, v))
    keywords = {"scale": options["scaling"], "quantize": options["quantize"], "backend": options["backend"]}
    return magi.attention(q, k, v, options["mask"], **keywords).float(), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a causal model with full attention (%(default)s)")
    add("--text", type=Path, metavar="FILE", help="(the language reference that comes with Python)")
    add("--tokens", type=int, default=32768, help="(%(default)s)")
    add("--context", type=int, default=2048, help="tokens that the model reads at once (%(default)s)")
    add("--backend", choices=("torch", "hopper"), default="torch", help="(%(default)s)")
    args = parser.parse_args()
    if not 1 < args.context <= args.tokens:
        parser.error(f"--context is {args.context}, but must be from 2 to --tokens, {args.tokens}")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(dict.fromkeys(topics.values()))
    except (OSError, UnicodeError) as error:
        parser.error(f"--text cannot be read: {error}")
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    if len(ids) < args.tokens:
        parser.error(f"--tokens is {args.tokens}, but the text has only {len(ids)}")

    device, mask = "cuda" if torch.cuda.is_available() else "cpu", magi.Mask.causal(args.context)
    windows = torch.tensor(ids[: args.tokens], device=device).unfold(0, args.context, args.context)
    transformers.AttentionInterface.register("quantized", attend)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation="quantized"
    )
    model.to(device).requires_grad_(False)
    print(f"{args.model}, {len(windows)} x {args.context} tokens, the {args.backend} back end on {device}")
    found = {}
    for quantize in None, "int8", "fp8":
        options = {"mask": mask, "quantize": quantize, "backend": args.backend, "use_cache": False}
        losses = [float(model(window[None], labels=window[None], **options).loss) for window in windows]
        found[quantize] = math.exp(sum(losses) / len(losses))
        print(f"{quantize or 'bf16':6}{found[quantize]:9.4f}{found[quantize] / found[None] - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main()
