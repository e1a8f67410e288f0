"""Passes that are wrong on purpose."""

from dataclasses import replace

from xdsl.dialects.builtin import StringAttr
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from stepwell.compiler import driver


class Edit(ModulePass):
    """Applies `change(op, compilation)` to the n-th op of one name, with plain xDSL."""

    name = "edit"

    def __init__(self, op_name, change, n=0):
        vars(self).update(op_name=op_name, change=change, n=n)

    def apply(self, ctx, module):
        parts = [x for x in module.ops if x.properties.get("sym_name") != StringAttr("measure")]
        ops = [op for part in parts for op in part.walk() if op.name == self.op_name]
        self.change(ops[self.n], ctx)


def replacing(op_name, make, n=0):
    return Edit(op_name, lambda op, _: Rewriter.replace_op(op, make(op)), n)


def spoil(monkeypatch, name, edit):
    """Makes one of the compiler's own passes end with `edit`."""

    def spoiled(step):
        class Spoiled(ModulePass):
            name = step.name

            def apply(self, ctx, module):
                step.run.apply(ctx, module)
                edit.apply(ctx, module)

        return replace(step, run=Spoiled())

    steps = [spoiled(step) if step.name == name else step for step in driver.PIPELINE]
    monkeypatch.setattr(driver, "PIPELINE", steps)
