"""A web server on loopback that knows no ranges, counts what it sends, and fails on request."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        faults = self.server.faults.get(self.path.lstrip("/"))
        self.fault = faults.pop(0) if faults else None
        if isinstance(self.fault, int):
            return self.send_error(self.fault)
        return super().do_GET()

    def copyfile(self, source, outputfile):
        content = source.read()
        content = content[: len(content) // 2] if self.fault == "drop" else content
        self.server.sent.append((self.path.lstrip("/"), len(content)))
        outputfile.write(content)


@contextmanager
def served(folder):
    """`faults` has, by a file's name, what its next requests get: a status, or "drop" for half of it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.url, server.faults, server.sent = f"http://127.0.0.1:{server.server_port}", {}, []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
