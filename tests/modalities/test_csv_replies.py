"""What haizen writes as CSV is never a formula to a spreadsheet."""

import csv

import numpy as np
import pytest

from haizen.modalities.table.csv_writing import csv_line
from haizen.platforms.sagemaker.worker import media


@pytest.mark.parametrize("text", ["=1+1", "@SUM(A1)", "+A1", "-2+3", "\t=1", "\r=1", " =1", '=F("a","b")'])
def test_a_formula_becomes_text(text):
    assert next(csv.reader([csv_line([text, 1])])) == [f"'{text}", "1"]


@pytest.mark.parametrize("cell", [-1, -2.5e-9, "-1", "+1.5e3", "-", "++", "<=50K", "a=b", "a;=b", "it's", ""])
def test_numbers_and_plain_text_stay_as_they_are(cell):
    assert next(csv.reader([csv_line([cell])])) == [str(cell)]


def test_a_sagemaker_handlers_answer_holds_no_formula():
    assert media.encode(np.array([["=1+1", "-3"]]), "text/csv") == b"'=1+1,-3\n"
