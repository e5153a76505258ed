"""The private ops that judge and weigh a batch's rows. Each is small, and on a GPU worth fusing for its launches.

An op runs its Triton kernel if its caller passes `fused=True` and the sizes suit it, and else plain torch.
"""

MAX_BLOCK = 16_384
"""The longest row that a kernel holds in one block."""
