"""Shape inference for custom operators: JSON shape rules, in the format of Huawei's GE."""

from anyshape.rules.rule import ShapeRule

__all__ = ["ShapeRule"]
