import signal

import pytest


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM"])
def test_a_broker_says_that_it_ignores_a_signal_and_serves_on(cli, name):
    broker = cli.broker()
    assert "SIGTERM stops" in broker.signal(signal.Signals[name]).said(f"ignored {name}")
    assert cli.run("pub", "t", "x").returncode == 0


@pytest.fixture
def hangup_handler(request):
    before = signal.signal(signal.SIGHUP, request.param)  # the commands inherit it
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("hangup_handler", [signal.SIG_DFL], indirect=True)
def test_a_client_says_goodbye_when_its_terminal_closes(cli, hangup_handler):
    broker = cli.broker("-v")
    assert cli.sub("t", "--name", "s").signal(signal.SIGHUP).wait() == 0
    broker.said("'s' departed: closed")


@pytest.mark.parametrize("hangup_handler", [signal.SIG_IGN], indirect=True)
def test_a_client_under_nohup_outlives_its_terminal(cli, hangup_handler):
    cli.broker()
    subscriber = cli.sub("t", "-C", "1").signal(signal.SIGHUP)
    cli.run("pub", "t", "x")
    assert (subscriber.wait(), subscriber.output) == (0, b"x\n")
