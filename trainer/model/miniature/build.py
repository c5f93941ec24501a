"""Build a miniature: a model's real class with small random weights, a tokenizer, and its real chat template."""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from trainer.data.chat.template import named_template
from trainer.data.sources import SAMPLES
from trainer.errors import UnfitError
from trainer.families import FAMILIES, Miniature
from trainer.model.loading.source import ModelSource
from trainer.storage import files

_VOCABULARY = 1024


def miniature_folder(name: str) -> Path:
    """`name` is a family, or `family/template`. It is built once, from a fixed seed, so all nodes get the same."""
    family, _, template_name = name.partition("/")
    if family not in FAMILIES:
        raise UnfitError(f'model.name: there is no miniature of "{family}". There are {", ".join(FAMILIES)}.')
    spec = FAMILIES[family].miniature
    template = named_template(template_name or spec.template)
    if template is None:
        raise UnfitError(f'model.name: there is no chat template "{template_name}".')
    samples = sorted(SAMPLES.glob("*.jsonl"))
    key = [asdict(spec), template, version("transformers"), [*map(files.file_digest, [Path(__file__), *samples])]]

    def fill(folder: Path) -> None:
        tokenizer = _tokenizer(spec, template, samples)
        tokenizer.save_pretrained(folder)
        _model(spec, tokenizer).save_pretrained(folder)

    return _built_once(family, key, fill)


def miniature_of(source: ModelSource) -> Path:
    """Shrink any model's own config, and keep its tokenizer and template. Its weights are not read."""
    import torch
    from transformers import logging

    from trainer.model.loading import load
    from trainer.model.probe import miniature_config

    tokenizer = source.tokenizer()
    config = miniature_config(source.config(), len(tokenizer))
    config.get_text_config().update(
        {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    )

    def fill(folder: Path) -> None:
        logging.disable_progress_bar()
        tokenizer.save_pretrained(folder)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            options = {"dtype": torch.float32, "trust_remote_code": source.trust_remote_code}
            load.auto_class(config).from_config(config, **options).save_pretrained(folder)
        for path in source.folder.glob("generation_config.json"):  # for its stop tokens
            shutil.copyfile(path, folder / path.name)

    vocabulary = sorted(tokenizer.get_vocab().items())
    return _built_once(config.model_type, [config.to_json_string(), tokenizer.chat_template, vocabulary], fill)


def twin_of(source: ModelSource) -> Path:
    """Make a model with a miniature's config and tokenizer, and other random weights."""
    import torch
    from transformers import logging

    from trainer.model.loading import load

    tokenizer, config = source.tokenizer(), source.config()

    def fill(folder: Path) -> None:
        logging.disable_progress_bar()
        tokenizer.save_pretrained(folder)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            options = {"dtype": torch.float32, "trust_remote_code": source.trust_remote_code}
            load.auto_class(config).from_config(config, **options).save_pretrained(folder)

    return _built_once(
        f"{config.model_type}-twin", [config.to_json_string(), sorted(tokenizer.get_vocab().items())], fill
    )


def _built_once(name: str, key: object, fill: Callable[[Path], None]) -> Path:
    folder = files.cache_folder() / "miniatures" / f"{name}-{files.value_digest(key)[:12]}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                with files.whole_folder(folder) as partial:
                    fill(partial)
    return folder


def _tokenizer(spec: Miniature, template: str, samples: list[Path]) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    learner = trainers.BpeTrainer(
        vocab_size=_VOCABULARY,
        special_tokens=list(spec.special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([path.read_text(encoding="utf-8") for path in samples], learner)
    if spec.bos:
        bos = [(spec.bos, backend.token_to_id(spec.bos))]
        backend.post_processor = processors.TemplateProcessing(single=f"{spec.bos} $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=spec.bos, eos_token=spec.eos, pad_token=spec.eos, chat_template=template
    )


def _model(spec: Miniature, tokenizer: Any) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, logging

    logging.disable_progress_bar()
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    text = spec.text_config | tokens | {"vocab_size": _VOCABULARY, "max_position_embeddings": 32768}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if spec.vision_config is None:
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(spec.model_type, **text))
        config = AutoConfig.for_model(spec.model_type, text_config=text, vision_config=spec.vision_config)
        return AutoModelForImageTextToText.from_config(config)
