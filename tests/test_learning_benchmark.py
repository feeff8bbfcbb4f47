"""How the learning benchmark tunes its baseline."""

from benchmarks.learning import __main__ as benchmark


def test_a_setting_that_was_lucky_on_the_first_seed_is_not_chosen(tmp_path, monkeypatch):
    lucky, steady = benchmark.baseline("3e-4", "1.0"), benchmark.baseline("5e-4", "1.0")
    accuracies = {lucky: [0.9, 0.4, 0.5], steady: [0.7, 0.7, 0.7]}
    monkeypatch.setattr(
        benchmark,
        "run",
        lambda trial, *_: {"curve": [{"accuracy": accuracies.get(trial.settings, [0.1] * 3)[trial.seed]}]},
    )
    record = benchmark.Record(tmp_path / "results.jsonl")
    assert record.tuned("135M", "hard") is None
    record.tune("135M", "hard", tmp_path, "float32")
    assert benchmark.Record(record.path).tuned("135M", "hard") == steady and len(record.results) == 6 + 3 * 2
