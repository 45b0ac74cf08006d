"""The parts of the benchmarks that decide what a figure means. No speed is measured here."""

import json
import runpy

from support import ROOT

texts, results = (runpy.run_path(str(ROOT / "benchmarks" / name)) for name in ("texts.py", "results.py"))


def article(context: str, *questions: str) -> dict:
    return {"paragraphs": [{"context": context, "qas": [{"question": each} for each in questions]}]}


def test_no_sample_measures_agreement_even_if_two_articles_hold_it(tmp_path):
    file = tmp_path / "squad.json"
    file.write_text(json.dumps({"data": [article("A\nb", "Who?", "Why?"), article("C", "Who? ", "When?")]}))
    every, samples, unseen = texts["read"](file)
    assert (sorted(every.questions), every.paragraphs) == (["When?", "Who?", "Why?"], ["A b", "C"])
    assert (sorted(samples.questions), samples.paragraphs) == (["Who?", "Why?"], ["A b"])
    assert (unseen.questions, unseen.paragraphs) == (["When?"], ["C"])


def test_texts_are_dealt_once_each_into_requests_of_equal_length():
    given = ["x" * length for length in range(1, 15)]
    requests = texts["dealt"](given, 4)
    assert sorted(text for each in requests for text in each) == given[:12]
    assert [sum(map(len, each)) for each in requests] == [26] * 3


def test_a_target_is_judged_by_the_median_of_each_rounds_own_ratio():
    ours, theirs = [10, 40, 30], [10, 20, 25]
    assert results["ratio_row"]("m", ours, theirs, 1.25) == ["m", "1.20x", "1.00 to 2.00", "1.25x", "NO"]
    assert results["ratio_row"]("m", ours, theirs, 1.25, is_ceiling=True)[3:] == ["at most 1.25x", "yes"]
    assert results["share_row"]("m", 198, 200, 0.995) == ["m", "99.0% (198 of 200)", "-", "99.5%", "NO"]
