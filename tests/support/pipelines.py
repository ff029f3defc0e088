"""A pipeline of Monet's three stages on a tiny model."""

import yaml

from tests.recipes.latent.scenarios import write_project

STAGES = {
    "warmup": {"latent": {"stage": 1}},
    "two": {"start": "warmup", "teacher": "warmup", "latent": {"alignment": "observations"}},
    "three": {
        "start": "warmup",
        "teacher": "two",
        "cache": True,
        "answers": "eval.jsonl",
        "latent": {"stage": 3},
    },
}


def write_pipeline(folder, model, stages=STAGES):
    config = write_project(folder, model)
    settings = yaml.safe_load(config.read_text()) | {"output_dir": "runs", "stages": stages}
    settings["generate"], settings["train"]["max_steps"] = {"max_tokens": 3, "force_latents": True}, 1
    del settings["data"]["eval"]
    config.write_text(yaml.safe_dump(settings, sort_keys=False))
    return config
