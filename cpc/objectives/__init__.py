"""Self-supervised training objectives: CPC, SimCLR, MoCo, BYOL and CLIP, with their losses.

To add an objective, subclass `Objective` and `ObjectiveSettings` from `cpc.objectives.base`, and
register the settings class in `cpc/builtin.py`.
"""
