import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import trainer as api
from tests.support.model_hub import stopping_at
from tests.support.processes import trainer
from tests.support.runs import chat, chats, checkpoints, column, manifest, metrics, pairs, tiny_recipe, write_jsonl
from tests.support.templates import byte_tokenizer
from trainer.data.cases import Case
from trainer.evaluation.replies import ScoredReplies, default_metrics, metrics_named
from trainer.export.saving import stored_weights
from trainer.generation.generate import Reply
from trainer.generation.replies import ReplyFormat, ReplyParser
from trainer.recipe.load import load_recipe
from trainer.rewards.built_in import Answer
from trainer.rewards.judge import Judge
from trainer.run.best import Criterion

FUNCTIONS = '''
import json, pathlib

def letters(prompts, completions, trainer_state, log_metric, log_extra, **columns):
    pathlib.Path("seen.json").write_text(json.dumps({"prompts": prompts, "completions": completions} | columns))
    return [sum(ids) for ids in columns["completion_ids"]]

def scripted(completions):
    """Best at step 2, by the steps in the run's own metrics."""
    path = pathlib.Path("run/metrics.jsonl")
    step = path.read_text().count('"grad_norm"') if path.exists() else 0
    return [[9, 1, 5, 4, 5, 3, 7][step]] * len(completions)

def raises(completions, **_):
    return [1 / 0]

def short(completions, **_):
    return [1.0]

def needs(completions, answer):
    return answer

def late(completions, references, **_):
    return [1 / (made[0]["content"] == wanted) for made, wanted in zip(completions, references)]
'''
EVERY_STEP = {"eval_every": 1, "keep": 1}


@pytest.fixture(autouse=True)
def _functions(_own_folder):
    Path("mine.py").write_text(FUNCTIONS)


def test_metrics_reach_the_line_the_report_and_eval_and_get_their_rows():
    rows = [{"prompt": f"the timer {n}", "completion": f"rings in {n} minutes", "n": n} for n in range(12)]
    Path("one-line.json").write_text(json.dumps(rows))
    evaluation = {"metrics": ["rouge_l", "mine.py:letters"], "rows": 3, "max_new_tokens": 4}
    data = {"train": "one-line.json", "eval": None, "eval_fraction": 0.25}
    trainer("train", tiny_recipe(data=data, evaluation=evaluation, training={"max_steps": 2})).ok()
    last, seen = metrics()[-1], json.loads(Path("seen.json").read_text())
    assert len(set(seen["n"])) == 3 and seen["prompts"] == [f"the timer {n}" for n in seen["n"]]
    assert [sample["wanted"] for sample in last["samples"]] == seen["completion"] == seen["references"]
    assert [sample["reply"] for sample in last["samples"]] == seen["completions"]
    assert [row["reply"] for row in api.open_run("run").predict(seen["prompts"], max_new_tokens=4)] == seen[
        "completions"
    ]
    figures = api.open_run("run").evaluate()
    for name in ("letters", "rouge_l"):
        assert [figures.base[name], figures.tuned[name]] == pytest.approx(column("run", f"eval_{name}"))
    report = Path("run/report.html").read_text()
    assert "Held-out letters" in report and "Sample replies" in report and seen["completion"][0] in report


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        ({"metrics": ["mine.py:raises"]}, r"mine.py:\d+, in raises: ZeroDivisionError"),
        ({"metrics": ["mine.py:short"]}, "returned 1 values for 3 completions"),
        ({"metrics": ["mine.py:needs"]}, "missing a required argument: 'answer'.*messages"),
        ({"metrics": ["rougeL"]}, 'Did you mean "rouge_l"'),
        ({"metrics": ["tool_name_correct"]}, "applies to none"),
        ({"best": "eval_los"}, 'Did you mean "eval_loss"'),
    ],
)
def test_a_faulty_metric_or_figure_is_refused_by_the_checks(evaluation, message):
    with pytest.raises(api.TrainerError, match=message):
        api.check(tiny_recipe(evaluation=evaluation))


def test_a_metric_that_fails_later_names_its_line_and_the_run_goes_on_once_it_is_mended():
    recipe = tiny_recipe(evaluation={"metrics": ["mine.py:late"], "max_new_tokens": 2}, training={"max_steps": 1})
    failed = trainer("train", recipe)
    assert (
        failed.code == 1
        and "mine.py:" in failed.err
        and "ZeroDivisionError" in failed.err
        and "Traceback" not in failed.err
    )
    Path("mine.py").write_text(FUNCTIONS.replace("1 / (made", "1 * (made"))
    trainer("train", recipe).ok()
    assert column("run", "eval_late") == [0, 0]


def test_built_in_metrics_give_known_values():
    texts = [
        ("the cat sat on the mat today", "The cat lay on the mat"),
        ("Привет, мир", "привет мир"),
        ("SELECT a, b FROM t WHERE a > 12;", "select a, b  from t where a > 12;"),
    ]
    cases = [Case(position=0, turn=0, source="", prompt_ids=[], answer_ids=[], answer=wanted) for wanted, _ in texts]
    parser = ReplyParser(byte_tokenizer("qwen3"), ReplyFormat())
    scored = ScoredReplies(cases, [Reply(parser.tokenizer.encode(given), True) for _, given in texts], parser)
    with Judge(metrics_named(["rouge_l", "exact_match", "last_number_match"]), "key", parser) as judge:
        scored.add_metrics(judge)
    assert scored.counts() == {"cut_off": 3, "rouge_l": 3, "exact_match": 3, "last_number_match": 1}
    assert scored.scores == {
        "cut_off": [0, 0, 0],
        "rouge_l": pytest.approx([2 * 5 / (7 + 6), 1, 1]),
        "exact_match": [0, 0, 1],
        "last_number_match": [None, None, 1],
    }


@pytest.mark.parametrize("objective", ["sft", pytest.param("orpo", marks=pytest.mark.slow)])
def test_each_sources_loss_is_what_it_has_alone(objective):
    rows = {"sft": chats, "orpo": pairs}[objective](5, start=100)
    sources = [write_jsonl("maths.jsonl", rows[:2]), {"path": write_jsonl("b.jsonl", rows[2:]), "name": "code"}]
    recipe = tiny_recipe(objective={"type": objective}, training={"max_steps": 1})
    trainer("train", recipe, f"data.eval={json.dumps(sources)}").ok()
    for name, data in (("alone", "b.jsonl"), ("whole", write_jsonl("both.jsonl", rows))):
        trainer("train", recipe, f"data.eval={data}", f"output.dir={name}").ok()
    assert column("run", "eval_loss/code") == pytest.approx(column("alone", "eval_loss"), rel=1e-5)
    assert column("run", "eval_loss") == pytest.approx(column("whole", "eval_loss"), rel=1e-5)
    if objective == "sft":
        tuned = api.open_run("run").evaluate(rows=0).tuned
        assert tuned["loss/maths"] == pytest.approx(column("run", "eval_loss/maths")[-1], rel=1e-5)


def test_the_best_checkpoint_is_kept_and_final_and_patience_holds_across_a_resume():
    evaluation = {"metrics": ["mine.py:scripted"], "max_new_tokens": 1, "best": "eval_scripted", "patience": 3}
    recipe = tiny_recipe(evaluation=evaluation, output=EVERY_STEP)
    assert trainer(3, "train", recipe, target=stopping_at).code == 143
    assert checkpoints() == ["step-2", "step-3"]
    trainer("train", recipe).ok()
    assert column("run", "eval_scripted") == [9, 1, 5, 4, 5, 3] and checkpoints() == ["step-2", "step-5"]
    assert (manifest()["status"], manifest()["steps"], manifest("run/final")["steps"]) == ("finished", 5, 2)
    final, best = load_file("run/final/adapter_model.safetensors"), stored_weights(Path("run/checkpoints/step-2"))
    assert final.keys() == best.keys() and all(final[name].equal(best[name]) for name in best)
    assert f"{column('run', 'eval_loss')[2]:.4f} |" in Path("run/final/README.md").read_text()


@pytest.mark.parametrize(
    ("settings", "step"),
    [([], 1), (["best=f1"], 2), (["best=loss/a"], 1), (["best=eval_f1", "higher_is_better=false"], 1)],
)
def test_a_loss_is_better_lower_and_any_other_figure_higher(settings, step):
    lines = [dict.fromkeys(("eval_loss", "eval_f1", "eval_loss/a"), n) | {"step": n} for n in range(3)]
    recipe = load_recipe("quickstart", [f"evaluation.{setting}" for setting in settings])
    assert Criterion.of(recipe).ranked(lines)[0]["step"] == step


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_every_strategy_gives_the_same_replies_and_the_same_best(family):
    """The ranks have prompts of other lengths, and so other numbers of passes."""
    evaluation = {"metrics": ["mine.py:letters"], "max_new_tokens": 4, "best": "eval_loss", "higher_is_better": True}
    held_out = [*chats(2, start=100), chat("is " * 30, "clear")]
    recipe = tiny_recipe(family, None, held_out, evaluation=evaluation, training={"max_steps": 2}, output=EVERY_STEP)
    trainer("train", recipe, "output.dir=one").ok()
    wanted = load_file("one/final/adapter_model.safetensors")
    for strategy in ("zero3", "fsdp", *["ddp", "zero2"] * (family == "llama")):
        trainer("train", recipe, f"execution.strategy={strategy}", ranks=2).ok()
        assert column("run", "eval_letters") == column("one", "eval_letters"), strategy
        assert column("run", "loss") == pytest.approx(column("one", "loss"), rel=1e-4)
        found = load_file("run/final/adapter_model.safetensors")
        assert manifest("run/final")["steps"] == 1 and all(found[n].allclose(wanted[n], atol=5e-4) for n in wanted)
        shutil.rmtree("run")


@pytest.mark.slow
def test_a_sweep_ranks_its_runs_and_skips_the_finished_ones():
    recipe = tiny_recipe(training={"max_steps": 2})
    refused = trainer("sweep", recipe, "--over", "adapter.targets=[attention,nothing]")
    assert refused.code == 2 and "No run is started" in refused.err and not Path("run").exists()
    trainer("sweep", recipe, "--over", "training.learning_rate=[1e-5]").ok()
    swept = trainer("sweep", recipe, "--over", "training.learning_rate=[1e-5,1e-2]", "--json").ok()
    runs = json.loads(swept.out)["runs"]
    assert [run["values"] for run in runs] == [{"training.learning_rate": rate} for rate in (1e-2, 1e-5)]
    assert [run["score"] for run in runs] == [column(run["run"], "eval_loss")[-1] for run in runs]
    assert len(manifest(runs[1]["run"])["starts"]) == 1 and "1 are finished already" in swept.err
    assert "2 runs compared" in Path("run/report.html").read_text()


def test_only_replies_with_one_right_answer_get_default_metrics():
    texts = [
        "It was a long day for all of them.",
        "#### Summary\nIt was a long day for them.",
        "Sure!",
        "So it is\n#### 4",
    ]
    prose, heading, short, final = (Answer(text, []) for text in texts)

    assert default_metrics([prose, heading, short, final, None]) == [
        [],
        [],
        [],
        ["exact_match", "last_number_match"],
        [],
    ]
    assert default_metrics([short, prose]) == [["exact_match"], []]
    assert default_metrics([Answer("", [{"name": "a"}]), prose])[1] == ["no_call_correct"]
