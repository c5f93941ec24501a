"""Export a result in one of three formats, for `trainer export` and `Run.export`."""

from pathlib import Path

from trainer.console import say, size
from trainer.errors import UnfitError
from trainer.inference.result import Result

FORMATS = ("adapter", "merged", "gguf")


def export(
    result: Result,
    kind: str,
    output: Path,
    dtype: str = "auto",
    gguf_type: str = "bf16",
    llama_cpp: Path | None = None,
    check: bool = True,
) -> Path:
    """Write the export, and return its folder, or for GGUF its file."""
    if kind not in FORMATS:
        raise UnfitError(f'There is no export format "{kind}". There are {", ".join(FORMATS)}.')
    if kind == "gguf":
        from trainer.export.gguf import find_converter, write_gguf

        model, modelfile = write_gguf(result, find_converter(llama_cpp), output, gguf_type, dtype, check)
        say(f"Wrote {model} ({size(model.stat().st_size)}). For Ollama: ollama create NAME -f {modelfile}")
        return model
    from trainer.export.adapter import write_adapter
    from trainer.export.merge import new_folder, write_merged

    with new_folder(output) as folder:
        if kind == "adapter":
            write_adapter(result, folder)
        else:
            write_merged(result, folder, dtype, check=check)
        written = sum(path.stat().st_size for path in folder.iterdir())
    loader = "PEFT" if kind == "adapter" else "transformers"
    say(f"Wrote {output} ({size(written)}), which {loader} loads with from_pretrained.")
    return output
