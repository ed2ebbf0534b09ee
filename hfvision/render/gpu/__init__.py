"""The renderer for NVIDIA GPUs. Workers pack plans and JPEGs, and CUDA kernels decode and draw them."""
