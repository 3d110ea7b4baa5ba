"""Run the `lcmd` command as `python -m lcmd_dask`."""

from lcmd_dask.cli import main

if __name__ == "__main__":
    main()
