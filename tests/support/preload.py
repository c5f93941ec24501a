"""What the fork server imports, once, so that each process that a test starts need not."""

import gc
import importlib

from trainer.model.patches import import_bitsandbytes_offline

import_bitsandbytes_offline()
for _module in (
    *("trainer.cli.main", "trainer.workflows.train", "trainer.engine.loop", "trainer.model.loading.quantize"),
    *("trainer.engine.strategies.zero", "trainer.engine.strategies.fsdp", "torch._dynamo", "torch.optim.adamw"),
    *(
        f"transformers.models.{name}.modeling_{name}"
        for name in ("llama", "mistral", "gemma3", "glm4_moe_lite", "qwen3_5_moe")
    ),
    "transformers.models.auto.tokenization_auto",
    *(
        "trainer.evaluation.evaluate",
        "trainer.workflows.chat",
        "trainer.export.merge",
        "trainer.report.page",
        "trainer.inference.thinking",
    ),
):
    importlib.import_module(_module)
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")  # builds a table
importlib.import_module("trainer.data.secrets").scanner()  # which every `check` needs
gc.freeze()  # or each process's first collection would copy every page
