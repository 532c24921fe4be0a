"""Encoders (g_enc), which map the output of a front end to one latent per frame or patch.

To add an encoder, subclass `Local` and `EncoderSettings` from `cpc.nn.base` in a module of this
package, and register the settings class in `cpc/builtin.py`.
"""
