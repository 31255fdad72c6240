"""Moves between padded batches and the packed tokens that the varlen functions take."""

from __future__ import annotations

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Gathers rows."""
    return input[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Scatters rows into zeros."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Gathers rows, and also returns the input."""
    return input[indices], input


def _packed(states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero()[:, 0]
    offsets = torch.cat((lengths.new_zeros(1), lengths)).cumsum(0, dtype=torch.int32)
    return states.flatten(0, 1)[indices], indices, offsets, int(lengths.max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs a batch. Gives tokens, indices, offsets, the longest length, and each used length."""
    is_kept = attention_mask.bool()
    used = is_kept.sum(-1, dtype=torch.int32)
    if unused_mask is not None:
        is_kept = is_kept | unused_mask.bool()
    return *_packed(hidden_states, is_kept, is_kept.sum(-1)), used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Packs a batch whose mask lists the lengths of the sequences in each item, then zeros."""
    lengths = attention_mask_in_length
    tokens = torch.arange(lengths.shape[-1], device=lengths.device)
    return _packed(hidden_states, tokens < lengths.sum(-1, keepdim=True), lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Unpacks tokens into a batch that is padded with zeros."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))
