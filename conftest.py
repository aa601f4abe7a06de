"""Keeps every test, doctest and child process away from the user's cache of compiled programs."""

import os

# Many tests also change a constant that a program is traced with, which its key would not show.
os.environ["JAXSMO_NO_CACHE"] = "1"
