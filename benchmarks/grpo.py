"""Time whole GRPO steps of `trainer train` and of TRL's GRPOTrainer, on the same prompts and reply limit.

A reply's reward is its hash, so that no group can be skipped, and both sides train on all.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.common import MODEL, TRAINER, Finished, files_or_shared, hardware, run
from trainer.rewards.noise import NOISE
from trainer.run.metrics import read_metrics

SAMPLES, LEARNING_RATE = 8, 1e-6
TRIALS = [("generate", "1"), ("generate", "4"), ("generate_batch", "1")]  # the peer's sampler, and rows at a time
LIMITS = {"stock_toolcall_train.jsonl": 64, "gsm8k_train.jsonl": 128}  # of a reply, in tokens


def fastest_peer(command: list[str], settings: list[tuple[str, str]]) -> tuple[tuple[str, str], Finished]:
    """Run the peer in each setting, and return the fastest with its run."""
    runs, seconds = {}, {}
    for setting in settings:
        runs[setting] = run([*command, *setting])
        result = json.loads(runs[setting].out)
        seconds[setting] = sum(step["seconds"] for step in result["steps"])
        times = f"{seconds[setting]:.1f} s, {result['sampling_seconds']:.1f} s of that sampling"
        print(f"{setting[0]}, {setting[1]} row(s): {times}, {runs[setting].peak_gib:.2f} GiB", file=sys.stderr)
    best = min(seconds, key=seconds.get)
    return best, runs[best]


def compare(file: Path, prompts: int, steps: int, limit: int, setting: list[str] | None, folder: Path) -> list[str]:
    recipe = [
        *("quickstart", f"model.name={MODEL}", "adapter.targets=all-linear", "objective.type=grpo"),
        *(f"objective.rewards={NOISE}", f"objective.samples={SAMPLES}"),
        *(f"data.train={json.dumps(str(file))}", f"data.max_examples={steps * prompts}", "data.shuffle=false"),
        *(f"training.batch_size={prompts}", f"training.learning_rate={LEARNING_RATE}", "training.schedule=constant"),
        *(f"objective.max_new_tokens={limit}", f"output.dir={folder / 'run'}"),
    ]
    (folder / "prompts.jsonl").write_text(run([*TRAINER, "preview", *recipe, "--json"]).out)
    peer = [sys.executable, "-m", "benchmarks.peer_grpo", str(folder / "prompts.jsonl"), str(limit)]
    fastest, theirs = fastest_peer([*peer, str(prompts)], [(setting[0], setting[1])] if setting else TRIALS)
    ours = run([*TRAINER, "train", *recipe])

    their_steps, our_steps = json.loads(theirs.out)["steps"], read_metrics(folder / "run")
    assert len(our_steps) == len(their_steps) == steps
    if any(line["no_spread"] for line in our_steps + their_steps):
        sys.exit(f"{file.name}: a group's replies were all alike, so the two sides did not train on the same groups.")
    cells, seconds = [], []
    for lines, finished in ((our_steps, ours), (their_steps, theirs)):
        seconds.append(fmean(line["seconds"] for line in lines))
        length = fmean(line["target_tokens"] for line in lines) / (prompts * SAMPLES)
        cells.append(f"{seconds[-1]:.1f} s, {finished.peak_gib:.2f} GiB, replies of {length:.0f}")
    return [*cells, f"{fastest[0]}, {fastest[1]} row(s) at a time", f"{seconds[1] / seconds[0]:.2f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--prompts", type=int, default=4, help="in a step")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--max-new-tokens", type=int, help="by default 128, and 64 for the tool calls")
    parser.add_argument("--peer", nargs=2, metavar=("SAMPLER", "ROWS"), help="found fastest earlier, to skip the trial")
    given = parser.parse_args()
    print(f"SmolLM2-135M, fp32, LoRA rank 16, {given.prompts} prompts × {SAMPLES} replies a step, {hardware()}.")
    print(f"Times and the replies' tokens are means over {given.steps} step(s).\n")
    print("| data | reply limit | ours | GRPOTrainer | its fastest setting | speed-up |")
    print("|---" * 6 + "|")
    for file in files_or_shared(given.files, list(LIMITS)):
        limit = given.max_new_tokens or LIMITS.get(file.name, 128)
        with tempfile.TemporaryDirectory() as folder:
            cells = compare(file, given.prompts, given.steps, limit, given.peer, Path(folder))
        print(f"| {' | '.join([file.stem, str(limit), *cells])} |", flush=True)


if __name__ == "__main__":
    main()
