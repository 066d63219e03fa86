"""Train mini-kimi with transformers' Kimi-K2.5, on one CPU thread: python -m examples.train_mini_kimi

Rewrites everything in examples/mini-kimi except the chat template.
"""

import copy
import json
import random
from collections.abc import Callable
from pathlib import Path

import regex
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Kimi_K25Config, Kimi_K25ForConditionalGeneration

from kimi_kernels.records import patch_grid
from kimi_kernels.reference.patches import pack_patches
from kimi_kernels.reference.resize import resize
from kimi_triton.prompt import Renderer, load_tokenizer
from kimi_triton.prompt.media import MediaLoader
from kimi_triton.prompt.media.rules import ImageRule
from kimi_triton.prompt.template import load_template
from kimi_triton.prompt.tokenizer import KIMI_SPLIT_PATTERN
from kimi_triton.records.messages import Prompt

from . import checkpoint
from .checkpoint import MARKER_IDS, TEXT_CONFIG, VISION_CONFIG
from .lessons import COLOURS, Lesson, colour_lesson, question_lesson, screen_lesson, tool_lesson

FOLDER = Path(__file__).parents[1] / "mini-kimi"
SEED = 0
SIGHT_STEPS, STEPS = 500, 600
LESSONS_PER_STEP = {colour_lesson: 7, question_lesson: 6, tool_lesson: 4, screen_lesson: 2}
UNSCORED = -100


def load_renderer() -> Renderer:
    limits = json.loads((FOLDER / "preprocessor_config.json").read_text())["media_proc_cfg"]
    rule = ImageRule(14, 2, limits["in_patch_limit"], limits["patch_limit_on_one_side"])
    media = MediaLoader(MARKER_IDS["<|media_pad|>"], TEXT_CONFIG["hidden_size"], rule)
    return Renderer(load_tokenizer(FOLDER), load_template(FOLDER), media)


def write_tokenizer(rng: random.Random) -> None:
    """One token for each word of the lessons, found by rendering them with a vocabulary of bytes."""
    checkpoint.write_vocabulary(FOLDER, [])
    renderer = load_renderer()
    words = set()
    for lesson in [draw(rng) for draw in LESSONS_PER_STEP for _ in range(100)]:
        text = renderer.tokenizer.decode(renderer.render(lesson.chat).token_ids) + lesson.reply
        for piece in regex.split("|".join(map(regex.escape, MARKER_IDS)), text):
            words.update(regex.findall(KIMI_SPLIT_PATTERN, piece, flags=regex.VERSION1))
    checkpoint.write_vocabulary(FOLDER, words - {"🦉"})


def build_model() -> Kimi_K25ForConditionalGeneration:
    vision = {key.removeprefix("vt_").removeprefix("init_"): value for key, value in VISION_CONFIG.items()}
    config = Kimi_K25Config(
        text_config=copy.deepcopy(TEXT_CONFIG),
        vision_config=vision,
        projection_hidden_size=vision["hidden_size"],
        image_token_id=MARKER_IDS["<|media_pad|>"],
        tie_word_embeddings=False,
    )
    model = Kimi_K25ForConditionalGeneration(config)
    model.set_experts_implementation("eager")
    with torch.no_grad():
        model.get_input_embeddings().weight.normal_(0, 0.5)
        model.model.mm_projector.out_proj.weight.normal_(0, 0.1)  # pictures start as loud as words
        for name, weight in model.named_parameters():
            if ".mlp.experts." in name:  # put on the INT4 grid and frozen, so that packing loses nothing
                codes, scale = checkpoint.quantize(weight.normal_(0, 0.05))
                weight.copy_((codes * scale).flatten(-2)).requires_grad_(False)
    return model


def picture_inputs(prompts: list[Prompt]) -> dict[str, Tensor]:
    if not (media := [each for prompt in prompts for each in prompt.media]):
        return {}
    images = [resize(torch.from_numpy(each.frames), *each.size) for each in media]
    sizes = [image.shape[:3] for image in images]
    pixels = torch.cat([image.flatten() for image in images])
    patches = pack_patches(pixels, sizes, 14, 2, [0.5] * 3, [0.5] * 3, torch.float32)
    grids = torch.tensor([(1, *patch_grid(*size[1:], 14, 2)) for size in sizes])
    return {"pixel_values": patches.view(-1, 3, 14, 14), "image_grid_thw": grids}


def train(weights: list[Tensor], steps: int, draw_losses: Callable[[], list[Tensor]]) -> None:
    optimizer = torch.optim.AdamW(weights, lr=2e-3, betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 2 * (1 - step / steps))
    )
    for step in range(steps):
        losses = draw_losses()
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: losses", *(f"{loss.item():.4f}" for loss in losses), flush=True)


def teach_sight(model: Kimi_K25ForConditionalGeneration, renderer: Renderer, rng: random.Random) -> None:
    """The tower learns alone to give each colour one embedding, and is then frozen. That saves most of its cost."""
    targets = dict(zip(COLOURS, torch.randn(len(COLOURS), TEXT_CONFIG["hidden_size"]) / 2, strict=True))

    def draw_losses() -> list[Tensor]:
        lessons = [colour_lesson(rng) for _ in range(24)]
        inputs = picture_inputs([renderer.render(lesson.chat) for lesson in lessons])
        pictures = model.model.get_image_features(**inputs).pooler_output
        wanted = [next(row for colour, row in targets.items() if colour in each.reply) for each in lessons]
        return [
            torch.stack(
                [(got - row).square().mean() for got, row in zip(pictures, wanted, strict=True)]
            ).mean()
        ]

    weights = [*model.model.vision_tower.parameters(), *model.model.mm_projector.parameters()]
    train(weights, SIGHT_STEPS, draw_losses)
    for weight in weights:
        weight.requires_grad_(False)


def score(model: torch.nn.Module, renderer: Renderer, lessons: list[Lesson]) -> tuple[Tensor, int]:
    """The mean loss of a whole reply, and how many replies greedy decoding would get right."""
    prompts = [renderer.render(lesson.chat) for lesson in lessons]
    rows, targets = [], []
    for prompt, lesson in zip(prompts, lessons, strict=True):
        reply = renderer.tokenizer.encode(lesson.reply)
        rows.append(torch.tensor(prompt.token_ids + reply[:-1]))
        targets.append(torch.tensor([UNSCORED] * (len(prompt.token_ids) - 1) + reply))
    inputs = {"input_ids": pad_sequence(rows, batch_first=True)}  # causal, so padding at the end is unseen
    logits = model(**inputs, **picture_inputs(prompts), use_cache=False).logits
    wanted = pad_sequence(targets, batch_first=True, padding_value=UNSCORED)
    scored = wanted != UNSCORED
    loss = F.cross_entropy(logits[scored], wanted[scored], reduction="sum") / len(lessons)
    return loss, int(((logits.argmax(-1) == wanted) | ~scored).all(1).sum())


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(SEED)
    rng = random.Random(SEED)
    checkpoint.write_settings(FOLDER)
    write_tokenizer(rng)
    renderer, model = load_renderer(), build_model()

    def draw_losses() -> list[Tensor]:
        batches = ([draw(rng) for _ in range(count)] for draw, count in LESSONS_PER_STEP.items())
        return [score(model, renderer, lessons)[0] for lessons in batches]

    teach_sight(model, renderer, rng)
    train([weight for weight in model.parameters() if weight.requires_grad], STEPS, draw_losses)
    checkpoint.write_weights(FOLDER, model.state_dict())
    with torch.no_grad():
        for draw in LESSONS_PER_STEP:
            loss, right = score(model, renderer, [draw(rng) for _ in range(100)])
            print(f"{draw.__name__}: {right} of 100 fresh draws right, loss {loss:.4f}")


if __name__ == "__main__":
    main()
