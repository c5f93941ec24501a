"""Time the sampler and transformers' batched `generate` on the same prompts, and compare their greedy replies."""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import MODEL, files_or_shared, hardware
from trainer.data.chat.template import choose
from trainer.data.formats.messages import to_messages
from trainer.data.formats.tools import to_tools
from trainer.engine.allocator import keep_freed_memory
from trainer.generation.generate import Decoding, Request, generate


def prompts_in(file: Path, tokenizer, count: int) -> list[list[int]]:
    """Render each row's messages before its last one, with its tools."""
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8-sig").splitlines()[:count]]
    template = choose("auto", tokenizer).with_tools
    conversations = [(to_messages(row["messages"][:-1], "messages", print), to_tools(row.get("tools"))) for row in rows]
    return [tokenizer.encode(template.render(*both, prompt=True), add_special_tokens=False) for both in conversations]


def batched(model, tokenizer, prompts: list[list[int]], batch_size: int, limit: int) -> list[list[int]]:
    """Generate for prompts of like length together, which is the peer's best order."""
    order, stop, replies = sorted(range(len(prompts)), key=lambda at: len(prompts[at])), tokenizer.eos_token_id, {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        inputs = tokenizer.pad({"input_ids": [prompts[at] for at in batch]}, padding_side="left", return_tensors="pt")
        made = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        replies |= {at: ids[: [*ids, stop].index(stop)] for at, ids in zip(batch, made.tolist(), strict=True)}
    return [replies[at] for at in range(len(prompts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="*", type=Path, help="JSON lines with messages and tools")
    parser.add_argument("--model", default=MODEL, help="a Hub id, or a folder such as a merged export")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=64, help="for both; `trainer predict` takes 64 on a CPU")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()
    file = files_or_shared(options.file, ["stock_toolcall_train.jsonl"])[0]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompts, limit = prompts_in(file, tokenizer, options.rows), options.max_new_tokens
    keep_freed_memory()  # for both
    batched(model, tokenizer, [prompts[0][:8]], 1, 2)  # reads the weights from the disk

    began = time.perf_counter()
    requests, decoding = [Request(prompt, limit) for prompt in prompts], Decoding([tokenizer.eos_token_id])
    ours = [reply.ids for reply in generate(model, requests, decoding, batch_size=options.batch_size)]
    between = time.perf_counter()
    theirs = batched(model, tokenizer, prompts, options.batch_size, limit)
    our_seconds, their_seconds = between - began, time.perf_counter() - between

    same = sum(one == other for one, other in zip(ours, theirs, strict=True))
    print(f"{hardware()}; {options.model}, fp32, batches of {options.batch_size}, up to {limit} new tokens")
    print("| file | prompts | prompt tokens | reply tokens | sampler | batched `generate` | speed-up | same replies |")
    print("|---|---|---|---|---|---|---|---|")
    print(
        f"| {file.name} | {len(prompts)} | {sum(map(len, prompts)):,} | {sum(map(len, ours)):,} | {our_seconds:.1f} s "
        f"| {their_seconds:.1f} s | {their_seconds / our_seconds:.1f}× | {same} |"
    )
    if same < len(prompts):
        raise SystemExit("The replies differ.")


if __name__ == "__main__":
    main()
