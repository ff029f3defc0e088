"""Gives an outside recipe a pretrained language model with LoRA, the fused head, export and `generate`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from monet_ds.config.schema import RunConfig
from monet_ds.data.conversations.conversation import Conversation
from monet_ds.data.conversations.parser import NoDialogue, RowParser
from monet_ds.data.conversations.template import ChatTemplate
from monet_ds.data.rows import BrokenRow, Fields, Measure
from monet_ds.data.text import TextEncoder
from monet_ds.generation.generator import Completion, Generator, PromptBatch, TypedPrompt, listed_answers
from monet_ds.generation.sampling import draw_tokens, require_finite
from monet_ds.models.backbones.families import text_backbone
from monet_ds.models.checkpoint import Checkpoint, without_weights
from monet_ds.models.diffusion import has_sliding_windows
from monet_ds.models.loading import Placement
from monet_ds.models.saving import Saver
from monet_ds.models.trainable import TrainableModel, TrainingPlan
from monet_ds.recipes.language_model.config import LanguageModelRun
from monet_ds.recipes.pretrained import PretrainedRecipe
from monet_ds.utils import activity
from monet_ds.utils.errors import UserError, format_names
from monet_ds.utils.hashing import code_digest, digest


class LanguageModelRecipe(PretrainedRecipe):
    """Serves as the base class of outside recipes that fine-tune a language model.

    A subclass sets `reader` and `term_weights` in its constructor, and defines `loss`.
    """

    config_class: ClassVar[type[LanguageModelRun]] = LanguageModelRun
    is_causal: ClassVar[bool] = True
    """If false, each token sees its whole row, and the subclass needs a `generate` of its own."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if not isinstance(config, LanguageModelRun):
            raise UserError(f"The config_class of {config.recipe} must be a subclass of LanguageModelRun.")
        self._backbone = backbone = text_backbone(Checkpoint.of(config.model))
        self.tokenizer = self.preprocessor = backbone.load_tokenizer()
        self._text, self._end_ids = TextEncoder(self.tokenizer), backbone.end_ids(self.tokenizer)
        self._template = ChatTemplate(self._text)
        backbone.require_plain_scheme(f"recipe {config.recipe}")
        skeleton = backbone.skeleton(is_causal=self.is_causal)
        if self.is_causal and has_sliding_windows(skeleton.model.config):
            raise UserError(f"{config.model.path} has sliding-window layers, which are not supported.")
        self.plan = TrainingPlan(backbone, skeleton, config)
        self.group_names, self.bases = self.plan.group_names, {"model.path": backbone.checkpoint}

    def tokenize(self, text: str) -> list[int]:
        """Returns the token ids of a user's text. A special token written in it is read as plain text."""
        return self._text.encode(self._text.literal(text))

    def prompt_ids(self, fields: Fields) -> list[int]:
        """Returns the tokens that `generate` continues: the row's prompt, in the chat template if any."""
        return self._encode_prompt(RowParser().for_reply(fields))

    def generate(
        self, model: TrainableModel, prompts: Sequence[list[int]], rngs: Sequence[np.random.Generator]
    ) -> list[list[int]]:
        """Returns each prompt's continuation. A finished one ends with EOS or an end-of-turn token."""
        if not self.is_causal:
            raise UserError(f"Recipe {self.config.recipe} is not causal, so it must define `generate`.")
        settings, device, longest = self.config.generate, model.head.weight.device, max(map(len, prompts))
        token_ids = torch.tensor([[0] * (longest - len(ids)) + ids for ids in prompts], device=device)
        lengths = torch.tensor(list(map(len, prompts)), device=device)
        is_present = torch.arange(longest, device=device) >= longest - lengths[:, None]
        cache, replies = DynamicCache(config=model.decoder.config), [list[int]() for _ in prompts]
        for _ in range(settings.max_tokens):
            logits = self._next_logits(model, token_ids, is_present, cache)
            token_ids = draw_tokens(logits, settings.temperature, [rng.random() for rng in rngs])[:, None]
            for reply, token in zip(replies, token_ids[:, 0].tolist(), strict=True):
                if not self._has_ended(reply):
                    reply.append(token)
            if all(map(self._has_ended, replies)):
                break
            is_present = torch.nn.functional.pad(is_present, (0, 1), value=True)
            activity.tick()
        return replies

    @classmethod
    def build_reader(cls, config: Any) -> Any:
        with without_weights():
            return cls(config).reader

    def build_model(self, placement: Placement) -> TrainableModel:
        return TrainableModel(self.plan, placement)

    def trainable(self, model: TrainableModel) -> TrainableModel:
        return model

    def parameter_groups(self, model: Any) -> Mapping[str, Sequence[nn.Parameter]]:
        """Refuses trained modules that a subclass has added, since no saved model would hold them."""
        saved = {*model.pretrained.parameters(), *(rows.rows for _, rows in model.token_tables().values())}
        if lost := [
            name for name, each in model.named_parameters() if each.requires_grad and each not in saved
        ]:
            raise UserError(
                f"Recipe {self.config.recipe} trains {format_names(lost)}, but a LanguageModelRecipe "
                "saves only "
                "the language model and its adapters. To add modules, subclass Recipe."
            )
        return super().parameter_groups(model)

    def exporter(self) -> type[Saver]:
        return self._backbone.native_saver

    def build_generator(self, folder: Path) -> Generator:
        return _TextGenerator(self)

    def _encode_prompt(self, conversation: Conversation) -> list[int]:
        turns, notes = conversation.prompt(), conversation.notes
        if self.tokenizer.chat_template:
            token_ids = self._template.prompt_ids(self._template.chat(conversation, turns), notes)
        elif len(turns) > 1:
            raise BrokenRow("a row of messages needs a chat template, but the model has none")
        else:
            token_ids = self._text.encode_prompt(
                self._text.literal(turns[0].text + conversation.opening, notes)
            )
        if not token_ids:
            raise BrokenRow("its prompt is empty")
        return token_ids

    def _next_logits(
        self, model: TrainableModel, token_ids: Tensor, is_present: Tensor, cache: Any
    ) -> Tensor:
        """Feeds the newest tokens of left-padded rows, and returns each row's next-token logits."""
        positions = (is_present.cumsum(1) - 1).clamp(min=0)[:, -token_ids.shape[1] :]
        states = model.decoder(
            inputs_embeds=model.embed(token_ids),
            attention_mask=is_present,
            position_ids=positions,
            cache=cache,
            use_cache=True,
        ).last_hidden_state
        require_finite(logits := model.logits(states[:, -1])[:, : len(self.tokenizer)])
        return logits

    def _has_ended(self, reply: Sequence[int]) -> bool:
        return bool(reply) and reply[-1] in self._end_ids


class _TextGenerator(Generator):
    """Connects a `LanguageModelRecipe` to `generate` and `eval --answers`."""

    unfinished_note = "were cut at generate.max_tokens."

    def __init__(self, recipe: LanguageModelRecipe) -> None:
        super().__init__(recipe.config)
        self._recipe = recipe
        sources = {Path(inspect.getfile(kind)) for kind in (type(recipe), LanguageModelRecipe)}
        self.fingerprint = digest(
            recipe.config.model_dump(mode="json", exclude=set(RunConfig.model_fields) | {"generate"}),
            recipe._text.fingerprint(),
            code_digest(*sorted(sources)),
        )

    def row_of(self, prompt: TypedPrompt) -> Fields:
        return {"prompt": prompt.text}

    def measure(self, fields: Fields) -> Measure:
        length = len(self.load(fields))
        if (conversation := _conversation_in(fields)) is None:
            return Measure(length)
        self._recipe._encode_prompt(conversation)  # This adds the notes of the chat template.
        return Measure(length, (), conversation.notes)

    def prompt_text(self, fields: Fields) -> str:
        conversation = _conversation_in(fields)
        return (
            conversation.prompt()[-1].text
            if conversation
            else self._recipe.tokenizer.decode(self.load(fields))
        )

    def reference_answers(self, fields: Fields) -> list[str]:
        conversation = _conversation_in(fields)
        given = conversation.expected() if conversation else fields.get("answer")
        return listed_answers(given, "an 'answer' that is text, a number or a list of them")

    def load(self, fields: Fields) -> list[int]:
        return self._recipe.prompt_ids(fields)

    def complete(
        self, model: Any, batch: PromptBatch, show: Callable[[str], None] | None
    ) -> list[Completion]:
        return list(map(self._completion, self._recipe.generate(model, batch.inputs, batch.rngs)))

    def _completion(self, reply: list[int]) -> Completion:
        is_finished = self._recipe._has_ended(reply)
        token_ids = reply[:-1] if is_finished else reply
        text = self._recipe.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        return Completion(text, is_finished, len(token_ids))


def _conversation_in(fields: Fields) -> Conversation | None:
    """Returns None for a row that has no known form, which the recipe's own `prompt_ids` may still read."""
    try:
        return RowParser().for_reply(fields)
    except NoDialogue:
        return None
