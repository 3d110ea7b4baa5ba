import inspect

import pytest
from typer.main import get_command

import lcmd_dask
from lcmd_dask.commands import app
from lcmd_dask.job.schema import Options
from lcmd_dask.settings import OPTIONS


@pytest.mark.parametrize("name", OPTIONS)
def test_a_setting_is_a_keyword_a_flag_and_a_key_of_a_job(name):
    default = OPTIONS[name].default
    for function in (lcmd_dask.index, lcmd_dask.dry_run):
        keyword = inspect.signature(function).parameters[name]
        assert (keyword.kind, keyword.default) == (keyword.KEYWORD_ONLY, default)
    flags = {each.opts[0]: each.default for each in get_command(app).commands["index"].params}
    assert flags[f"--{name.replace('_', '-')}"] == default
    assert getattr(Options(**{name: default}), name) == default
