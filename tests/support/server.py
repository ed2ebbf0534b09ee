"""A file server on loopback that notes what it is asked for."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serve(folder):
    """Gives `url`, `sent` (a path and a count of bytes for each answer), and the switch `ranges`."""
    state = SimpleNamespace(sent=[], ranges=True)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer()

        def do_GET(self):
            data = self.answer()
            state.sent.append((self.path, len(data)))
            self.wfile.write(data)

        def answer(self):
            path = folder / self.path.lstrip("/")
            whole = data = path.read_bytes() if path.is_file() else b""
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if state.ranges else None
            self.send_response(404 if not path.is_file() else 206 if wanted else 200)
            if wanted:
                data = whole[int(wanted[1]) : int(wanted[2]) + 1]
                self.send_header("Content-Range", f"bytes {wanted[1]}-{int(wanted[1]) + len(data) - 1}/{len(whole)}")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client may hang up early
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield state
        finally:
            server.shutdown()
