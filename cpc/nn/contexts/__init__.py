"""Context networks (g_ar, the autoregressive model), which summarize the latents causally.

To add a context network, subclass `Context` and `ContextSettings` from `cpc.nn.base` in a module
of this package, and register the settings class in `cpc/builtin.py`. `dilated` is a short example.
"""
