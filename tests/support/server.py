"""A file server on loopback that notes what it is asked for, and that can be slow, strict or broken."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reply_with_fault(self, state):
        """Answers if the fault is a status, and gives the fault."""
        fault = state.fault(self.path) if self.command == "GET" else None
        if isinstance(fault, int | tuple):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            self.reply(status, b"", headers)
        return fault

    def reply_with_file(self, state, whole, fault=None, headers=()):
        headers = {"ETag": f'"{hashlib.md5(whole).hexdigest()}"'} | dict(headers) if state.etags else {}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if state.ranges else None
        status, data = 200, whole
        if wanted and self.headers.get("If-Range") in (None, headers.get("ETag")):
            start = int(wanted[1])
            if start >= len(whole):
                return self.reply(416, b"", {"Content-Range": f"bytes */{len(whole)}"})
            status, data = 206, whole[start : int(wanted[2] or len(whole)) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(data) - 1}/{len(whole)}"
        self.reply(status, b"", headers | {"Content-Length": len(data)})
        if self.command == "HEAD":
            return None
        if fault:
            state.cut.append((self.path, len(data) // 2))
            self.wfile.write(data[: len(data) // 2])
            self.close_connection = True
            return state.closing.wait(60 if fault == "stall" else 0.05)
        state.sent.append((self.path, len(data)))
        step = state.bytes_per_second // 20 if state.bytes_per_second else len(data) or 1
        for start in range(0, len(data), step):
            self.wfile.write(data[start : start + step])
            state.closing.wait(0.05 if state.bytes_per_second else 0)
        return None

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        pass  # a client may hang up early


def new_state():
    """`sent` and `cut` have a path and a count of bytes for each whole and each broken answer, and `asked` a method,
    a path and the headers for each request. `ranges`, `etags` and `bytes_per_second` are switches.

    `fault` may be set to a function from a path to None, an HTTP status, a status with headers, "cut" or "stall".
    """
    switches = {"ranges": True, "etags": True, "bytes_per_second": None, "fault": lambda path: None}
    return SimpleNamespace(sent=[], cut=[], asked=[], closing=threading.Event(), **switches)


@contextmanager
def running(handler, state):
    """Gives the server's URL."""
    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            state.closing.set()
            server.shutdown()


@contextmanager
def serve(folder):
    """Gives a `new_state` with `url`. To s3fs it is an endpoint for reading, whose buckets are the subfolders."""
    state = new_state()

    class Files(Handler):
        def do_GET(self):
            state.asked.append((self.command, self.path, self.headers))
            if isinstance(fault := self.reply_with_fault(state), int | tuple):
                return
            path = folder / unquote(self.path.lstrip("/").partition("?")[0])
            if path.is_file():
                self.reply_with_file(state, path.read_bytes(), fault)
            else:
                self.reply(404)

        do_HEAD = do_GET

    with running(Files, state) as state.url:
        yield state
