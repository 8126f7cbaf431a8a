"""Which build of ONNX Runtime suits an image's CUDA."""

import re

import pytest
from advert_classifier.session import cuda_advice
from packaging.requirements import Requirement

from support.handlers import ROOT


@pytest.mark.parametrize(
    ("built_for", "present", "suitable", "unsuitable"),
    [
        ("12.8", "13.0", "1.27", "1.26"),
        ("13.0", "12.1", "1.26", "1.27"),
        ("", "13.0", "1.32", "1.20"),
    ],
)
def test_the_advice_names_a_file_with_the_right_build(built_for, present, suitable, unsuitable):
    file = ROOT / "bert_oja_skillless" / cuda_advice(built_for, present).split()[-1]
    allowed = Requirement(re.search("(?m)^onnxruntime-gpu.*", file.read_text())[0]).specifier
    assert suitable in allowed and unsuitable not in allowed
    assert cuda_advice(present, present) == cuda_advice(built_for, None) == ""
