import pytest

from fanflow import ConfigurationError, Fanflow, Permanent, step


@step
def connect(password: str) -> None:
    raise Permanent(f"cannot reach postgresql://shop:{password}@db/shop")


def test_a_password_in_a_handlers_error_is_neither_logged_nor_stored(fanflow_env, caplog):
    run = fanflow_env.flow.enqueue(connect, "hunter2")
    status, (failed,) = run.wait(), run.steps()
    for text in (caplog.text, status.error, failed.error, failed.traceback):
        assert "postgresql://shop:" in text and "hunter2" not in text


def test_an_unknown_driver_option_is_named(mysql_url):
    with pytest.raises(ConfigurationError, match="colour"):
        Fanflow(None, database_url=f"{mysql_url}?colour=red").migrate()
