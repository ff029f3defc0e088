"""Provides fused training ops, each with a Triton and a PyTorch backend. It needs only torch and triton."""

from monet_kernels.align.op import latent_alignment_loss
from monet_kernels.loss.op import masked_diffusion_loss, token_log_probs
from monet_kernels.pool.op import adaptive_latent_pool

__all__ = ["adaptive_latent_pool", "latent_alignment_loss", "masked_diffusion_loss", "token_log_probs"]
