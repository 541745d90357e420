from point2vec.utils.display import progress


def test_a_bar_on_the_terminal_leaves_piped_results_alone(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # makes rich take stderr for a terminal
    monkeypatch.setenv("TERM", "xterm")
    for item in progress("ab", "Working"):
        print(item)
    printed = capsys.readouterr()
    assert printed.out == "a\nb\n"
    assert "Working" in printed.err
