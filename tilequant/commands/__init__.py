"""What each `tilequant` command does. `cli.py` has their options."""
