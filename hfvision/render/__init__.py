"""The operations that transforms plan, and their rendering. `fused_raster.choose_renderer` picks Numba or OpenCV."""
