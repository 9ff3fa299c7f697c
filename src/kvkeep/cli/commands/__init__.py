"""One module a command, with a function of the same name.

`kvkeep --help` imports them all, so each leaves NumPy, torch and the engines until it runs.
"""
