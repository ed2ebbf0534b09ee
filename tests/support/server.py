"""A file server on loopback that notes what it is asked for."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serve(folder):
    """Gives `url`, `sent` (a path and a count of bytes for each answer), and the switch `ranges`.

    `fault` may be set to a function from a path to None, an HTTP status, "cut" or "stall".
    """
    state, closing = SimpleNamespace(sent=[], ranges=True, fault=lambda path: None), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer()

        def do_GET(self):
            if isinstance(fault := state.fault(self.path), int):
                self.send_error(fault)
                return
            data = self.answer()
            if fault:
                self.wfile.write(data[: len(data) // 2])
                closing.wait(60 if fault == "stall" else 0)
                return
            state.sent.append((self.path, len(data)))
            self.wfile.write(data)

        def answer(self):
            path = folder / self.path.lstrip("/").partition("?")[0]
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

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client may hang up early
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield state
        finally:
            closing.set()
            server.shutdown()
