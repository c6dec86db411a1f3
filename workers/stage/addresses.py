"""Whether a server is on this machine, where no proxy can reach it and no other host can call it."""

import ipaddress


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
