"""The steps of `trainer bench` through plain transformers and PEFT, one row at a time and with nothing recomputed."""

import json
import time
from pathlib import Path
from statistics import median

import torch
from peft import LoraConfig, get_peft_model

from trainer.model.adapters.targets import resolve_targets
from trainer.model.loading import load
from trainer.model.loading.source import find_model
from trainer.recipe.load import load_recipe
from trainer.workflows.bench import bench_recipe


def plain_steps(words, layers, rows, device):
    device, recipe = torch.device(device), bench_recipe(load_recipe(words[0], words[1:]), Path.cwd(), layers, 3, rows)
    on_gpu, adapter = device.type == "cuda", recipe.adapter
    model = load.load_model(find_model(recipe.model), torch.bfloat16 if on_gpu else torch.float32, device=device)
    targets = resolve_targets(model, adapter).linear
    config = LoraConfig(r=adapter.rank, lora_alpha=adapter.alpha, lora_dropout=adapter.dropout, target_modules=targets)
    model = get_peft_model(model, config).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, seconds = torch.optim.AdamW(trained, fused=True), []
    data = torch.tensor([json.loads(line)["input_ids"] for line in Path(recipe.data.train).read_text().splitlines()])
    for step in data.to(device).split(rows):
        began = time.perf_counter()
        for ids in step.split(1):
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            (loss / rows).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step(), optimizer.zero_grad(), norm.item(), trained[0].sum().item()  # the last waits for the device
        seconds.append(time.perf_counter() - began)
    figures = {"tokens_per_step": step.numel(), "tokens_per_second": step.numel() / median(seconds[1:])}
    figures |= {"trainable_parameters": sum(parameter.numel() for parameter in trained)}
    print(json.dumps(figures | {"peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None}), flush=True)
