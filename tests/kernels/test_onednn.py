"""Products through oneDNN against fp64, on whichever processor runs the tests."""

import subprocess
import sys

import pytest
import torch

from grpo_kernels import onednn, token_logprobs
from grpo_kernels.matmul import product_into
from grpo_lite.model.dense import dense_product
from grpo_lite.model.linear import AdaptedLinear, quantize

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture(autouse=True)
def shapes(monkeypatch):
    """Switches oneDNN on with small tiles, and lists the shapes that it is given."""
    torch.manual_seed(0)
    seen, product = [], onednn.product
    monkeypatch.setattr(onednn, "_is_faster", lambda: True)
    monkeypatch.setattr(onednn, "ROWS", 96)
    monkeypatch.setattr(onednn, "MIN_ELEMENTS", 512)
    monkeypatch.setattr(onednn, "product", lambda a, b: seen.append((*a.shape, *b.shape)) or product(a, b))
    return seen


def assert_near(got, expected):
    torch.testing.assert_close(got.double(), expected, rtol=1e-4, atol=2e-4)


WEIGHTS = {
    "rows": lambda: torch.randn(200, 333),
    "columns": lambda: torch.randn(333, 200).t(),
    "rows with gaps": lambda: torch.randn(200, 400)[:, 7:340],
    "columns with gaps": lambda: torch.randn(333, 256)[:, 3:203].t(),
}


@pytest.mark.parametrize("layout", WEIGHTS)
@pytest.mark.parametrize("rows", [0, 1, 16, 33, 96, 205])
def test_products_in_every_layout(layout, rows, shapes):
    x, weight, bias = torch.randn(rows, 230)[:, 30:], WEIGHTS[layout](), torch.randn(333)
    expected = x.double() @ weight.double()
    wide = torch.full((rows, 340), torch.nan)
    product_into(wide[:, :333], x, weight, add=False)
    assert_near(wide[:, :333], expected)
    product_into(wide[:, :333], x, weight, add=True)
    assert_near(wide[:, :333], 2 * expected)
    assert wide[:, 333:].isnan().all()
    assert_near(dense_product(x, weight, bias), expected + bias)
    assert shapes or not rows


def test_the_code_for_many_lengths_does_not_pile_up():
    """In a process of its own, since the caches are sized at their first use. Without a limit they grow by 250 MB."""
    code = """
import psutil, torch
from grpo_kernels import onednn
x, weight, resident = torch.randn(700, 576), torch.randn(576, 192), []
for rows in range(100, 700):
    onednn.product(x[:rows], weight)
    resident.append(psutil.Process().memory_info().rss)
print((resident[-1] - resident[200]) // 2**20)
"""
    assert int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) < 50


def test_torchs_own_switch_and_other_number_formats_keep_it_off(shapes, monkeypatch):
    square = torch.randn(128, 128)
    assert onednn.suits(square, square) and not onednn.suits(square.bfloat16(), square.bfloat16())
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_near(dense_product(square, square), square.double() @ square.double())
    assert not shapes


@pytest.mark.parametrize("merged", [True, False])
def test_gradients_through_an_adapted_layer_and_the_head(merged, shapes, monkeypatch):
    monkeypatch.setattr("grpo_lite.model.linear.PART_ELEMENTS", 2**24 if merged else 2**14)
    layer = AdaptedLinear(*quantize(torch.randn(192, 256) / 16), None, torch.float32)
    x, a, b = (torch.randn(size).div(4).requires_grad_() for size in [(105, 256), (4, 256), (192, 4)])
    head, targets = torch.randn(500, 192) / 8, torch.randint(500, (105,))
    layer.pair = a, b
    assert layer.merges == merged
    got = token_logprobs(layer(x), head, targets, backend="torch")[0]
    hidden = x.double() @ (layer.base_weight().double() + b.double() @ a.double()).t()
    expected = (hidden @ head.double().t()).log_softmax(-1)[range(105), targets]
    assert_near(got, expected)
    for ours, formula in zip(torch.autograd.grad(got.sum(), (x, a, b)), torch.autograd.grad(expected.sum(), (x, a, b))):
        assert_near(ours, formula.double())
    assert shapes
