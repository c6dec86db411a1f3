"""Sends one message through Apprise. It is run as a script, so that a server that hangs cannot hold the driver.

The message and the URLs come on standard input. The exit code is 0 if all went out.
"""

import json
import signal
import sys

_PATIENCE_SECONDS = 60


def main() -> int:
    signal.alarm(_PATIENCE_SECONDS)  # Should the driver be gone.
    request = json.load(sys.stdin)
    import apprise

    services = apprise.Apprise(request["urls"])
    sent = services.notify(request["body"], request["title"], request["kind"], body_format="text")
    return 0 if sent else 1


if __name__ == "__main__":
    sys.exit(main())
