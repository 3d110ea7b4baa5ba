import inspect

import pytest
from typer.main import get_command

import lcmd_dask
from lcmd_dask.cli import app
from lcmd_dask.pipeline.job_file import SettingsSection
from lcmd_dask.settings import SETTING_FIELDS


@pytest.mark.parametrize("name", SETTING_FIELDS)
def test_a_setting_is_a_keyword_a_flag_and_a_key_of_a_job(name):
    default = SETTING_FIELDS[name].default
    for function in (lcmd_dask.index, lcmd_dask.dry_run):
        keyword = inspect.signature(function).parameters[name]
        assert (keyword.kind, keyword.default) == (keyword.KEYWORD_ONLY, default)
    flags = {each.opts[0]: each.default for each in get_command(app).commands["index"].params}
    assert flags[f"--{name.replace('_', '-')}"] == default
    assert getattr(SettingsSection(**{name: default}), name) == default
