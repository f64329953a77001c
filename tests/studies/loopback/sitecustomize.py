"""Keeps to loopback every Python process that has this folder on its `PYTHONPATH`.

Each leaves a file named after its id in the folder `LOOPBACK_RECORDS`, with one line for each
address or name that it was refused. Python raises an audit event before it makes the system call.
"""

import ipaddress
import os
import sys

_RECORD = os.path.join(os.environ["LOOPBACK_RECORDS"], str(os.getpid()))
_PLACE_OF_HOST = {
    **dict.fromkeys(("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"), 1),
    **dict.fromkeys(("socket.getaddrinfo", "socket.getnameinfo"), 0),
    **dict.fromkeys(("socket.gethostbyname", "socket.gethostbyaddr"), 0),
}


def _is_loopback(host):
    try:
        return host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _refuse_the_outside(event, arguments):
    if event not in _PLACE_OF_HOST:
        return
    target = arguments[_PLACE_OF_HOST[event]]
    if _PLACE_OF_HOST[event] == 1 and not isinstance(target, tuple):
        return  # the path of a Unix socket
    host = target[0] if isinstance(target, tuple) else target
    if not _is_loopback(host):
        with open(_RECORD, "a", encoding="utf-8") as record:
            print(event, host, file=record)
        raise PermissionError(f"{host} is not loopback")


open(_RECORD, "a").close()
sys.addaudithook(_refuse_the_outside)
