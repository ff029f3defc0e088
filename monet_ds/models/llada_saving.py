"""Writing a model or an adapter in LLaDA's own format, for its authors' tools."""

import shutil
from pathlib import Path
from typing import Any

from monet_ds.errors import UserError
from monet_ds.files import read_json_object, write_json
from monet_ds.models.llada_names import llada_name
from monet_ds.models.saving import Saver
from monet_ds.progress import say

_TOKENIZER_FILES = ("tokenizer.json", "special_tokens_map.json", "tokenizer_config.json")


class LladaSaver(Saver):
    """The base must be in that format. Its files are the pattern, since Transformers 4 must read these."""

    def _stored_name(self, name: str) -> str:
        return llada_name(name)

    def _adapter_config(self) -> Any:
        if self.model.head.has_lora and self.model.pretrained.config.tie_word_embeddings:
            raise UserError(
                "LLaDA's class has no layer for a tied head, so no adapter can name it. Export with --merge, "
                "or with export.names=transformers."
            )
        return super()._adapter_config()

    def _write_model_config(self, folder: Path) -> None:
        base = self.model.plan.skeleton.checkpoint
        settings = base.settings | ({"weight_tying": False} if self.model.head.has_lora else {})
        classes = base.settings.get("auto_map") or {}
        if Path(base.source).is_dir():
            files = {f"{target.partition('.')[0]}.py" for target in classes.values() if "--" not in target}
            for code in base.folder.glob("*.py"):
                shutil.copyfile(code, folder / code.name)
            if missing := sorted(file for file in files if not (folder / file).is_file()):
                say(f"{base.folder} lacks {' and '.join(missing)}, which LLaDA's tools will need.")
        else:  # Transformers' way to name code in another repository
            repository = "/".join(base.source.split("/")[:2])
            settings["auto_map"] = {
                name: target if "--" in target else f"{repository}--{target}"
                for name, target in classes.items()
            }
        write_json(folder / "config.json", settings)

    def _write_preprocessor(self, preprocessor: Any, folder: Path) -> None:
        base = self.model.plan.skeleton.checkpoint.folder
        for file in (base / name for name in _TOKENIZER_FILES if (base / name).is_file()):
            shutil.copyfile(file, folder / file.name)
        settings = folder / "tokenizer_config.json"
        own = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": preprocessor.chat_template}
        write_json(settings, (read_json_object(settings) if settings.is_file() else {}) | own)
