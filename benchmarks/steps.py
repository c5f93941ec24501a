"""Time whole optimizer steps of `trainer train` and of the fastest peer, in turn, on the same rows and targets."""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import MODEL, TRAINER, files_or_shared, hardware, run
from trainer.run.metrics import read_metrics

BATCH_SIZE, LEARNING_RATE, TRIAL_ROWS = 16, 2e-4, 4
WORK = {  # each public file's objective, and how many of the model's layers it uses
    "stock_toolcall_train.jsonl": ("sft", None),
    "gsm8k_openai_chat.jsonl": ("sft", None),
    "preference_openai.jsonl": ("orpo", None),
    "retail_agent_sft.jsonl": ("sft", 2),
}


def shortened(layers: int, folder: Path) -> str:
    script = (
        "import sys, transformers as t; name, layers, folder = sys.argv[1:];"
        "model = t.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=int(layers));"
        "model.save_pretrained(folder); t.AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
    )
    run([sys.executable, "-c", script, MODEL, str(layers), str(folder)])
    return str(folder)


def compare(file: Path, objective: str, layers: int | None, steps: int, fastest: str | None, folder: Path) -> str:
    model = shortened(layers, folder / "model") if layers else MODEL
    recipe = [
        *("quickstart", f"model.name={model}", "adapter.targets=all-linear", f"objective.type={objective}"),
        *(f"data.train={json.dumps(str(file))}", f"data.max_examples={steps * BATCH_SIZE}", "data.shuffle=false"),
        *(f"training.batch_size={BATCH_SIZE}", f"training.learning_rate={LEARNING_RATE}", "training.schedule=constant"),
        *("data.max_length=10240", "training.epochs=1", "training.warmup=0", f"output.dir={folder / 'run'}"),
    ]
    rows = run([*TRAINER, "preview", *recipe, "--json"]).out
    (folder / "rows.jsonl").write_text(rows)
    (folder / "trial.jsonl").write_text("".join(rows.splitlines(keepends=True)[:TRIAL_ROWS]))

    peer = [sys.executable, "-m", "benchmarks.peer_steps", model]
    if fastest is None:
        trials = json.loads(run([*peer, str(folder / "trial.jsonl"), str(TRIAL_ROWS), "0"]).out)
        for name, trial in trials.items():
            print(f"{file.name}: {name}: {trial['seconds'][0]:.1f} s for {TRIAL_ROWS} rows", file=sys.stderr)
        fastest = min(trials, key=lambda name: trials[name]["seconds"][0])
    theirs = run([*peer, str(folder / "rows.jsonl"), str(BATCH_SIZE), str(LEARNING_RATE), fastest])
    ours = run([*TRAINER, "train", *recipe])

    their_steps, our_steps = json.loads(theirs.out)[fastest], read_metrics(folder / "run")
    assert their_steps["losses"] and len(our_steps) == len(their_steps["seconds"])
    for line, loss in zip(our_steps, their_steps["losses"], strict=False):
        if not math.isclose(line["loss"], loss, rel_tol=1e-3):
            sys.exit(f"{file.name}: the losses of step {line['step']} differ: {line['loss']} here, {loss} there.")
    our_seconds, their_seconds = median(line["seconds"] for line in our_steps), median(their_steps["seconds"])
    sharing = sum(line["tokens"] for line in our_steps) / sum(line["computed_tokens"] for line in our_steps)
    cells = [
        file.stem + f", {layers} layers" * bool(layers),
        f"{our_seconds:.1f} s, {ours.peak_gib:.2f} GiB",
        f"{their_seconds:.1f} s, {theirs.peak_gib:.2f} GiB",
        *(fastest, f"{sharing:.2f}×", f"{their_seconds / our_seconds:.2f}×"),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--objective", choices=["sft", "orpo"])
    parser.add_argument("--layers", type=int, help="use only the model's first layers")
    parser.add_argument("--peer", help="the peer's setting that an earlier run found fastest, to skip the trial")
    given = parser.parse_args()
    files = files_or_shared(given.files, list(WORK))
    print(f"{MODEL}, fp32, LoRA rank 16, batch {BATCH_SIZE}, the median of {given.steps} steps, {hardware()}.")
    print("A row appears once its losses have been found to agree.\n")
    print("| data | ours | peer | the peer's fastest setting | fewer tokens | speed-up |\n" + "|---" * 6 + "|")
    for file in files:
        objective, layers = WORK.get(file.name, ("sft", None))
        with tempfile.TemporaryDirectory() as folder:
            row = compare(
                file, given.objective or objective, given.layers or layers, given.steps, given.peer, Path(folder)
            )
        print(row, flush=True)


if __name__ == "__main__":
    main()
