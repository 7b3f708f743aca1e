"""An HTTP server on loopback that answers each POST with server-sent events, as model APIs do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class EventStreamServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def build_events(self, path, request):
        """Return the events that answer the JSON `request`. A string is sent as it is, anything else as JSON."""
        raise NotImplementedError

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        events = self.server.build_events(self.path, request)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            self.wfile.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())

    def log_message(self, *arguments):
        pass
