"""A headless Firefox, fetched once from conda-forge into the user's cache."""

import asyncio
import contextlib
import os
import socket
from pathlib import Path

import rattler
from selenium import webdriver

from specrelease_sandbox.home import locked

PACKAGES = ("firefox", "geckodriver", "gtk3", "alsa-lib", "dbus", "xorg-libxtst")


def fetch():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    prefix = cache / "specrelease" / "firefox"

    async def install():
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)

    with locked(prefix.with_suffix(".lock")):
        if not (prefix / ".complete").exists():
            asyncio.run(install())
            (prefix / ".complete").touch()
    return prefix


@contextlib.contextmanager
def firefox(home):
    prefix = fetch()
    options = webdriver.FirefoxOptions()
    options.binary_location = str(prefix / "bin/FirefoxApp/firefox")
    options.add_argument("-headless")
    env = os.environ | {"LD_LIBRARY_PATH": str(prefix / "lib"), "HOME": str(home)}
    service = webdriver.FirefoxService(str(prefix / "bin/geckodriver"), env=env)
    # Its proxy is a port of ours that refuses, so nothing that it asks for leaves the machine.
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        options.set_preference("network.proxy.type", 1)
        options.set_preference("network.proxy.failover_direct", False)
        options.set_preference("network.proxy.allow_bypass", False)
        options.set_preference("network.dns.disabled", True)
        for scheme in ("http", "ssl"):
            options.set_preference(f"network.proxy.{scheme}", "127.0.0.1")
            options.set_preference(f"network.proxy.{scheme}_port", dead_end.getsockname()[1])
        with webdriver.Firefox(options, service) as driver:
            yield driver
