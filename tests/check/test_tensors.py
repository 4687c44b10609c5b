"""A sketch depends only on a tensor's values."""

import importlib

import pytest
import torch

tensors = importlib.import_module("mltrace.inside.check.tensors")
VALUES = torch.arange(-6.0, 6).view(3, 4)
COMPLEX = torch.complex(VALUES, VALUES)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("make", "plain"),
    [
        (VALUES.to_sparse, VALUES),
        (VALUES.to_sparse_csr, VALUES),
        (lambda: VALUES.to(torch.float8_e4m3fn), VALUES),
        (lambda: VALUES.T.contiguous().T, VALUES),
        (COMPLEX.conj, torch.complex(VALUES, -VALUES)),
    ],
)
def test_the_layout_and_the_type_do_not_matter(make, plain):
    assert tensors.output_sketch(make(), None) == pytest.approx(tensors.sketch(plain))


def test_an_empty_gradient_has_a_largest_value():
    assert tensors.largest(torch.zeros(3, 0)) == 0
