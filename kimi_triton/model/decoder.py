"""The decoder that every supported model is a configuration of."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kimi_kernels import Backend, patch_grid
from kimi_triton.config import MLAConfig, ModelConfig
from kimi_triton.model.attention import GroupedAttention, LatentAttention
from kimi_triton.model.batch import Batch
from kimi_triton.model.feed_forward import MLP, MoE
from kimi_triton.model.layers import Placement, RMSNorm, Weight
from kimi_triton.model.rotary import text_table
from kimi_triton.model.vision import Projector, VisionTower


class DecoderLayer(nn.Module):
    def __init__(self, place: Placement, config: ModelConfig, index: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.input_layernorm = RMSNorm(place, hidden, config.norm_eps)
        self.self_attn = (
            LatentAttention(place, hidden, config.attention)
            if isinstance(config.attention, MLAConfig)
            else GroupedAttention(place, hidden, config.attention, config.norm_eps)
        )
        self.post_attention_layernorm = RMSNorm(place, hidden, config.norm_eps)
        self.mlp = (
            MoE(place, hidden, config.moe, int4=index in config.int4_layers)
            if config.moe is not None and index in config.moe.layers
            else MLP(place, hidden, config.mlp_width, config.mlp_bias)
        )

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Tensor, rotary: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The residual stream is x + residual, going in and coming out: each norm does the pending sum."""
        x, residual = self.input_layernorm(x, residual)
        x = self.self_attn(x, batch, cache, rotary)
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x, batch), residual


class Model(nn.Module):
    """A model with unfilled parameters. `kimi_triton.checkpoint.load_model` returns a filled one."""

    rotary: Tensor

    def __init__(
        self, config: ModelConfig, ops: Backend, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        super().__init__()
        self.config, self.ops, self.dtype, self.device = config, ops, dtype, torch.device(device)
        place, hidden, vision = Placement(ops, dtype, self.device), config.hidden_size, config.vision
        self.embed_tokens = Weight(place, config.vocab_rows, hidden)
        self.layers = nn.ModuleList(DecoderLayer(place, config, index) for index in range(config.num_layers))
        self.norm = RMSNorm(place, hidden, config.norm_eps)
        self.lm_head = (
            self.embed_tokens if config.tied_embeddings else Weight(place, config.vocab_rows, hidden)
        )
        self.vision_tower = VisionTower(place, vision) if vision else None
        self.mm_projector = Projector(place, vision, hidden) if vision else None
        self.register_buffer("rotary", text_table(config.rope, config.max_positions, self.device))

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in chain(self.parameters(), self.buffers()))

    def cache_shape(self, num_pages: int, page_size: int) -> tuple[int, int, int, int]:
        """The shape of one layer's cache, whose dtype is the model's."""
        attention = self.config.attention
        if isinstance(attention, MLAConfig):
            return num_pages, 1, page_size, attention.latent_width + attention.rope_width
        return num_pages, attention.kv_heads, page_size, 2 * attention.head_width

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """Cache the batch's tokens, and return their [tokens, hidden] states after the final norm."""
        x, residual = F.embedding(batch.token_ids, self.embed_tokens.weight), None
        if batch.media is not None:
            x[batch.media.rows] = batch.media.embeddings
        for layer, cache in zip(self.layers, caches, strict=True):
            x, residual = layer(x, residual, batch, cache, self.rotary)
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [tokens, vocabulary]."""
        return F.linear(hidden, self.lm_head.weight).float()

    def encode_media(self, clips: Sequence[np.ndarray]) -> list[Tensor]:
        """Each clip's [tokens, hidden] embeddings, from resized uint8 RGB [frames, height, width, 3]."""
        vision = self.config.vision
        if vision is None or self.vision_tower is None or self.mm_projector is None:
            raise ValueError(f"A {self.config.model_type} model takes no images.")
        for clip in clips:
            if (
                clip.dtype != np.uint8
                or clip.shape[3:] != (3,)
                or not clip.size
                or len(clip) > vision.max_frames
            ):
                raise ValueError(
                    f"A clip must be uint8 [1 to {vision.max_frames} frames, height, width, 3], "
                    f"not {clip.dtype} {list(clip.shape)}."
                )
        if not clips:
            return []
        patch, merge, sizes = vision.patch_size, vision.merge, [clip.shape[:3] for clip in clips]
        grids = [(frames, *patch_grid(height, width, patch, merge)) for frames, height, width in sizes]
        pixels = torch.from_numpy(np.concatenate([clip.ravel() for clip in clips])).to(self.device)
        patches = self.ops.pack_patches(pixels, sizes, patch, merge, vision.mean, vision.std, self.dtype)
        tokens = self.mm_projector(self.vision_tower(patches, grids))
        return list(tokens.split([rows * columns // merge**2 for _, rows, columns in grids]))
