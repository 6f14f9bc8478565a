"""Programs to read and run: `python samples/NAME.py --help`."""
