"""As much of Redis as kvkeep uses, so that the short run needs no server to be installed."""

import fnmatch
import itertools
import random
import socketserver
import sys

_MOST_KEYS = 4096
_values = {}


def _set(key, value, *_):
    _values[key] = value
    for oldest in list(itertools.islice(_values, len(_values) > _MOST_KEYS)):
        _values.pop(oldest, None)
    return b"OK"


_COMMANDS = {
    b"INFO": lambda: b"maxmemory:1",
    b"GET": _values.get,
    b"MGET": lambda *keys: list(map(_values.get, keys)),
    b"SET": _set,
    b"PEXPIRE": lambda key, _: int(key in _values),
    b"STRLEN": lambda key: len(_values.get(key, b"")),
    b"UNLINK": lambda key: int(_values.pop(key, None) is not None),
    b"SCAN": lambda _, __, pattern, *___: [b"0", fnmatch.filter(list(_values), pattern)],
    b"RANDOMKEY": lambda: random.choice(list(_values) or [None]),
}


def _encode(reply):
    match reply:
        case None:
            return b"$-1\r\n"
        case int():
            return b":%d\r\n" % reply
        case list():
            return b"*%d\r\n%s" % (len(reply), b"".join(map(_encode, reply)))
    return b"$%d\r\n%s\r\n" % (len(reply), reply)


class _Client(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        while header := self.rfile.readline():
            name, *arguments = (self._word() for _ in range(int(header[1:])))
            self.wfile.write(_encode(_COMMANDS[name](*arguments)))

    def _word(self):
        return self.rfile.read(int(self.rfile.readline()[1:]) + 2)[:-2]


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address, request_queue_size = True, 512


if __name__ == "__main__":
    _Server(("127.0.0.1", int(sys.argv[1])), _Client).serve_forever()
