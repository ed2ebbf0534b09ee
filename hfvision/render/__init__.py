"""The operations that transforms plan, their fusing, and the kernels that run them."""
