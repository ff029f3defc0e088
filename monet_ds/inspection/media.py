"""A media record for `monet-ds data preview`: each sample's caption, and the shapes of its latents."""

from monet_ds.data.media.samples import Samples
from monet_ds.data.reader import Span
from monet_ds.data.rows import BrokenRow, DroppedRow, Fields
from monet_ds.data.sources.catalogue import Source


def preview_record(samples: Samples, fields: Fields, source: Source) -> list[Span]:
    kind, spans = samples.kind_of(source.name, source.modality), []
    for number in range(1, samples.count(fields, kind) + 1):
        try:
            clip = samples.clip(fields, kind, number)
            shape = samples.supplier.measure(clip)[0]
        except (BrokenRow, DroppedRow) as why:
            spans.append(Span("absent", 0, 0.0, f"sample {number} is left out: {why}"))
            continue
        spans.append(Span("context", 0, 0.0, f"sample {number}: {clip.caption!r}"))
        if shape.frames:
            sizes = f"{shape.frames} x {shape.height} x {shape.width}, aspect {shape.aspect}"
            spans.append(Span("latent", shape.tokens - shape.steps, 0.0, f"{clip.path}: {sizes}"))
        if shape.steps:
            spans.append(Span("latent", shape.steps, 0.0, f"{clip.paths[-1]}: {shape.steps} steps of sound"))
    return spans
