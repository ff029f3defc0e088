"""Writes an export's model card: its base model, its settings, its scores and the lines that load it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import yaml

from monet_ds.config.schema import RunConfig
from monet_ds.engine.recipe import Recipe
from monet_ds.engine.run_folder import RunFolder
from monet_ds.engine.sources import Source
from monet_ds.models.weights import ADAPTER_FILE
from monet_ds.recipes.pretrained import PretrainedRecipe
from monet_ds.recipes.registry import SHIPPED_RECIPES
from monet_ds.utils.errors import UserError
from monet_ds.utils.files import read_json_object
from monet_ds.utils.versions import __version__

# These say where and how fast a run executed, and not what it learned.
_LEFT_OUT = {
    *("version", "output_dir", "debug", "debug_rows", "deepspeed", "deepspeed_overrides", "kernels"),
    *("checkpoint", "tracking", "timeouts", "export", "likelihood"),
}
# Every other key of a report holds a setting.
_NO_SETTINGS = {
    *("version", "model", "weights", "step", "ema", "generate", "left_out", "notes", "file"),
    *("metrics", "counts", "categories", "rows"),
}
_SHOWN_DATA_KEYS = {"train", "eval", "test", "holdout", "max_length", "columns", "special_tokens"}


def write_card(folder: Path, name: str, config: RunConfig, recipe: Recipe, source: Source) -> None:
    """Writes README.md, unless the recipe has written its own. `name` is the path in the examples."""
    if (file := folder / "README.md").exists():
        return
    base, is_adapter = recipe.bases.get("model.path"), (folder / ADAPTER_FILE).is_file()
    settings = config.model_dump(mode="json", exclude=_LEFT_OUT, exclude_none=True)
    settings["data"] = {
        key: value for key, value in settings["data"].items() if key in _SHOWN_DATA_KEYS and value
    }
    metadata: dict[str, Any] = {"library_name": "monet-ds", "tags": ["monet-ds", *["lora"] * is_adapter]}
    if base and base.commit:
        relation = "adapter" if is_adapter else "finetune"
        metadata |= {"base_model": "/".join(base.source.split("/")[:2]), "base_model_relation": relation}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(quoted=json.dumps, yaml=_as_yaml, cell=_as_cell)
    run = RunFolder(source.path.parents[1] if source.saved else source.path.parent)
    text = environment.get_template("card.md.jinja").render(
        name=name,
        metadata=metadata,
        version=__version__,
        recipe=config.recipe,
        is_shipped=config.recipe in SHIPPED_RECIPES,
        base=base,
        is_adapter=is_adapter,
        source=source,
        usage=recipe.usage() if isinstance(recipe, PretrainedRecipe) else None,
        settings={
            key: value if key == "generate" else _without_folders(value) for key, value in settings.items()
        },
        losses=_logged_scores(run, source) if source.is_ema == config.evaluates_ema else {},
        reports=_reports(run, source),
    )
    file.write_text(text, encoding="utf-8", errors="replace")


def _logged_scores(run: RunFolder, source: Source) -> dict[str, float]:
    """Returns the held-out scores that training logged for the exported step."""
    scores: dict[str, float] = {}
    for record in run.held_out_records():
        scores |= record if record.get("test/step", record["step"]) == source.step else {}
    shown = (key for key in scores if key.startswith(("eval/", "test/")) and key != "test/step")
    return {key: scores[key] for key in shown if "/noise/" not in key and scores[key] is not None}


def _reports(run: RunFolder, source: Source) -> list[dict[str, Any]]:
    """Returns the run's newest report of `eval --answers` on these weights, for each file and settings."""
    newest = {}
    for path in sorted(run.results.glob("*.json"), key=lambda path: path.stat().st_mtime_ns):
        with suppress(UserError):
            report = read_json_object(path)
            # Reports without counts come from the first release's scorer.
            if (
                "counts" in report
                and source.step
                and (report["step"], report["ema"]) == (source.step, source.is_ema)
            ):
                shown = {
                    key: value
                    for key, value in report["generate"].items()
                    if value is not None and key != "batch_size"
                }
                shown |= {
                    key: report[key]
                    for key in sorted(report.keys() - _NO_SETTINGS)
                    if report[key] is not None
                }
                newest[report["file"], str(shown)] = report | {
                    "file": Path(report["file"]).name,
                    "generate": shown,
                }
    return list(newest.values())


def _without_folders(value: Any) -> Any:
    """Keeps only the last part of each path, since a card is published and a user's folders are private."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _as_yaml(value: Any) -> str:
    return yaml.safe_dump(
        value, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    ).strip()


def _as_cell(value: Any) -> str:
    """Returns a value as code in a Markdown table, where no user's text can act as markup."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`"
