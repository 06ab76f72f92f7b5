"""Running generated code under limits. docs/graders.md says what this does not protect against.

    worker (client.py) --> launcher.py --fork--> confine.py, then harness.py
                           watch.py

The launcher is a clean interpreter that has never seen the user's environment or an expected
output, so a fork of it is a fresh start that costs a few milliseconds.
"""
