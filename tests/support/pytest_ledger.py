"""A plug-in of pytest, which does for the Python tests what ledger.cpp does for the others."""

import os


def write(event, name):
    if path := os.environ.get("TILEFOLD_LEDGER"):
        with open(path, "a") as ledger:
            ledger.write(f"{event} {name}\n")


def pytest_runtest_logstart(nodeid):
    write("started", nodeid)


def pytest_runtest_logreport(report):
    if report.skipped:
        write("skipped", report.nodeid)
