"""The parts of the report that Python works out."""

import random

import pytest

from stepwell.compiler.inspect.report.diff import hunks
from stepwell.compiler.inspect.report.folding import Node, module_tree


def test_the_diff_ignores_numbering_and_keeps_equal_layers_apart():
    old = ["%a = f %x", "%a_1 = f %x", "%a_2 = f %x", "%b = g %a_2"]
    new = ["%a = f %x", "%a_1 = f %x", "%b = g %a_1"]
    assert hunks(old, new, [1, 2, 3, 4], [1, 3, 4]) == [(1, 2, 1, 1)]


def test_the_diff_has_a_line_whose_operand_is_another_value_under_the_same_name():
    old = ["%a = f %x", "%a_1 = f %x", "%a_2 = h %x", "%b = g %a_1"]
    new = ["%a = f %x", "%a_1 = h %x", "%b = g %a_1"]
    assert hunks(old, new, [1, 2, 3, 4], [1, 3, 4]) == [(1, 2, 1, 1), (3, 4, 2, 3)]


def test_the_diff_leaves_out_the_users_of_a_replaced_op():
    old, new = ["%a = f %x", "%b = g %a"], ["%a = h %x", "%b = g %a"]
    assert hunks(old, new, [1, 2], [1, 2]) == [(0, 1, 0, 1)]


def flattened(tree):
    return [n for item in tree for n in ([item] if type(item) is int else flattened(item["items"]))]


@pytest.mark.parametrize("seed", range(20))
def test_any_folding_leaves_each_node_after_what_it_reads(seed):
    draw = random.Random(seed)
    nodes = [
        Node(n, tuple(draw.choices("01a", k=draw.randrange(4))), draw.sample(range(n), min(n, 2)))
        for n in range(60)
    ]
    order = flattened(module_tree(nodes))
    assert sorted(order) == list(range(60))
    assert all(order.index(read) < order.index(x.number) for x in nodes for read in x.reads)


def test_a_module_that_is_called_twice_is_two_groups():
    paths = [("shared",)] * 3 + [()] + [("shared",)] * 3
    tree = module_tree([Node(n, path, [n - 1] * (n > 0)) for n, path in enumerate(paths)])
    assert [x if type(x) is int else x["items"] for x in tree] == [[0, 1, 2], 3, [4, 5, 6]]
